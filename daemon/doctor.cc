#include "daemon/doctor.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "base/descriptor_socket.h"
#include "base/errors.h"
#include "base/huge_pages.h"
#include "base/runtime_dir.h"
#include "base/size_text.h"
#include "daemon/machine.h"
#include "daemon/preflight.h"
#include "daemon/waiting.h"
#include "gpu/device.h"
#include "storage/small_file.h"
#include "storage/ssd/directory.h"
#include "storage/ssd/io_backend.h"

namespace kvtier::daemon {
namespace {

using Diagnoses = std::vector<Diagnosis>;
using enum Diagnosis::Verdict;

constexpr Bytes kDiskSample = MiB(64);
constexpr std::chrono::seconds kLongestDiskTest{20};
// Below this, as on a hard disk, a GPU computes most prompts sooner than they can be read.
constexpr double kLeastUsefulGigabytesPerSecond = 0.3;
// What one store's ring counts against the lock limit before Linux 5.12, with a margin.
constexpr Bytes kLockedByARing = KiB(64);

std::string TextOf(const absl::Status& status) { return std::string(Message(status)); }

void CheckSettings(Config& config, Problems problems, Diagnoses& found) {
  // Whoever names another user's daemon wants to reach it, not to start one in its place.
  const std::string cache = SocketPath(config.runtime_dir, kCacheSocket);
  if (access(config.runtime_dir.c_str(), W_OK) != 0 &&
      ConnectToDaemon(cache, SOCK_STREAM).status() != NoDaemonAt(cache))
    config.given.at("runtime-dir").refused = true;
  std::ranges::move(StartRefusals(config), std::back_inserter(problems));
  for (const absl::Status& problem : problems)
    found.push_back({"settings", kFail, TextOf(problem)});
  // That a daemon is running is no trouble here, and the check of the sockets says so.
  for (const std::string& warning : config.warnings) {
    if (!warning.starts_with("a kvtierd is running")) found.push_back({"settings", kWarn, warning});
  }
  if (!found.empty()) return;
  found.push_back(
      {"settings", kOk,
       fmt::format("{} give {} of RAM and {}",
                   config.file.empty() ? "the defaults" : "the settings in " + config.file,
                   FormatSize(config.ram),
                   config.ssd.directories.empty() ? "no SSD tier"
                                                  : FormatSize(config.ssd.budget) + " of SSD")});
}

Diagnosis CheckSockets(const Config& config) {
  const std::string dir =
      FindDaemon(config.given.at("runtime-dir").chosen() ? config.runtime_dir : "")
          .value_or(config.runtime_dir);
  const std::string cache = SocketPath(dir, kCacheSocket);
  absl::Status as_worker = ConnectToDaemon(cache, SOCK_STREAM).status();
  if (as_worker == NoDaemonAt(cache))
    return {"sockets", kOk, fmt::format("no daemon is running in {} yet", dir)};
  as_worker.Update(ConnectToDaemon(SocketPath(dir, kMemorySocket), SOCK_SEQPACKET).status());
  if (!as_worker.ok()) return {"sockets", kFail, TextOf(as_worker)};
  const bool may_control = ConnectToDaemon(SocketPath(dir, kAdminSocket), SOCK_STREAM).ok();
  return {"sockets", kOk,
          fmt::format("this user's engines can reach the daemon in {}{}", dir,
                      may_control ? "" : "; the other kvtier commands need sudo")};
}

Diagnosis CheckGpus() {
  const auto devices = gpu::Device::All();
  if (!devices.ok() && VisibleGpus() == 0) {
    return {"GPUs", kWarn, "none is visible, so only engines on the CPU can use the cache",
            "if the machine has one, install NVIDIA's driver; in a container, pass the GPUs in"};
  }
  if (!devices.ok()) {
    return {"GPUs", kFail, TextOf(devices.status()),
            "check that nvidia-smi works for this user, that the user may read and write "
            "/dev/nvidia*, and that CUDA_VISIBLE_DEVICES hides no GPU"};
  }
  for (const gpu::Device* device : *devices) {
    if (const absl::Status shared = device->CheckIsShared(); !shared.ok()) {
      return {"GPUs", kWarn, TextOf(shared) + ", so its KV goes through host memory",
              fmt::format("sudo nvidia-smi -i {} --compute-mode DEFAULT", device->uuid())};
    }
  }
  return {"GPUs", kOk, fmt::format("the driver shows {}", devices->size())};
}

Diagnosis CheckLockLimit(const Config& config) {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_cur == RLIM_INFINITY) return {"lock limit", kOk, "there is none"};
  const Bytes allowed(limit.rlim_cur);
  if (allowed >= kLockedByARing * std::max<size_t>(config.ssd.directories.size(), 1))
    return {"lock limit", kOk, FormatSize(allowed) + " is enough for io_uring"};
  return {"lock limit", kWarn, FormatSize(allowed) + " may be too little for io_uring",
          "raise it with ulimit -l, LimitMEMLOCK= in a unit, or --ulimit memlock=-1 in Docker"};
}

Diagnosis CheckIoUring() {
  const absl::Status status = MakeUringBackend().status();
  if (status.ok()) return {"io_uring", kOk, "it works"};
  return {"io_uring", kWarn, TextOf(status) + ", so disk I/O takes a pool of threads",
          "set the sysctl kernel.io_uring_disabled to 0; in a container, allow the io_uring calls "
          "in its seccomp profile"};
}

absl::StatusOr<Mapping> NewSharedMemory(Bytes size) {
  KVTIER_ASSIGN_OR_RETURN(const UniqueFd fd, CreateMemfd("kvtier-doctor", size));
  KVTIER_ASSIGN_OR_RETURN(Mapping memory,
                          Mapping::Create(fd.get(), size, Mapping::Access::kReadWrite));
  PopulateWithHugePages(memory.data(), size);
  return memory;
}

// The kernel splits each large call into many requests, which fill the disk's queue.
absl::StatusOr<Diagnosis> TimeDisk(const std::string& directory, int file) {
  KVTIER_ASSIGN_OR_RETURN(const Mapping memory, NewSharedMemory(kDiskSample));
  // Random bytes, because some disks compress.
  std::generate_n(reinterpret_cast<uint64_t*>(memory.data()),
                  kDiskSample.count() / sizeof(uint64_t), std::mt19937_64());
  const auto size = static_cast<ssize_t>(kDiskSample.count());
  const Time start = Clock::now();
  errno = ENOSPC;  // A short write sets none.
  if (pwrite(file, memory.data(), size, 0) != size || fdatasync(file) != 0)
    return SystemError(errno, "cannot write a test file for {}", directory);
  const Time written = Clock::now();
  if (pread(file, memory.data(), size, 0) != size)
    return SystemError(errno, "cannot read a test file for {}", directory);
  const double reads = static_cast<double>(size) / Seconds(Clock::now() - written) / 1e9;
  const double writes = static_cast<double>(size) / Seconds(written - start) / 1e9;
  const bool slow = reads < kLeastUsefulGigabytesPerSecond;
  return Diagnosis{"disk rate", slow ? kWarn : kOk,
                   fmt::format("{} read {} at {:.2f} GB/s, and wrote it at {:.2f}", directory,
                               FormatSize(kDiskSample), reads, writes),
                   slow ? "put ssd_dir on a local NVMe drive, or set ssd to 0" : ""};
}

// The test file has no name, so a running daemon never sees it, and a crash cannot leave it behind.
Diagnoses CheckDisk(const std::string& directory) {
  const UniqueFd file(
      open(NearestExisting(directory).c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  if (!file.valid()) {
    return {{"direct I/O", kWarn,
             TextOf(SystemError(errno, "cannot make a test file for {}", directory)),
             "run this as the daemon's user, with ssd_dir on a local ext4 or XFS file system"}};
  }
  const Bytes alignment = MakePlainBackend()->DirectAlignment(file.get()).value_or(kPageSize);
  if (alignment == Bytes(0) || alignment > kPageSize || fcntl(file.get(), F_SETFL, O_DIRECT) != 0) {
    return {{"direct I/O", kWarn, directory + " has none, so segments also fill the page cache",
             "put ssd_dir on a local ext4 or XFS file system"}};
  }
  const absl::StatusOr<Diagnosis> rate = TimeDisk(directory, file.get());
  return {{"direct I/O", kOk, "it works in " + directory},
          rate.value_or(Diagnosis{"disk rate", kWarn, TextOf(rate.status()),
                                  "make room on the disk, and check it for errors"})};
}

Diagnosis CheckCgroup(const Config& config) {
  const std::optional<MemoryLimit> limit = CgroupMemoryLimit();
  const Bytes installed = Bytes(sysconf(_SC_PAGESIZE)) * sysconf(_SC_PHYS_PAGES);
  if (!limit || limit->size >= installed) return {"cgroup", kOk, "it does not limit memory"};
  const std::string finding =
      fmt::format("{} limits memory to {}", limit->file, FormatSize(limit->size));
  const bool lowered = config.given.at("ram").origin.find("lowered") != std::string::npos;
  if (!lowered && config.ram < limit->size) return {"cgroup", kOk, finding};
  return {"cgroup", kWarn, finding + ", which restricts the RAM tier",
          "raise MemoryMax= of the unit, or the container's memory limit"};
}

Diagnosis CheckHugePages() {
  const absl::StatusOr<Mapping> memory = NewSharedMemory(kHugePageSize * 2);
  uint64_t huge_kib = 0;
  std::ifstream totals("/proc/self/smaps_rollup");
  for (std::string word; totals >> word;) {
    if (word == "ShmemPmdMapped:") totals >> huge_kib;
  }
  if (memory.ok() && huge_kib > 0) return {"huge pages", kOk, "shared memory gets them"};
  return {"huge pages", kWarn, "shared memory gets none, which slows copies and direct I/O",
          "use Linux 6.1 or newer, and do not set "
          "/sys/kernel/mm/transparent_hugepage/shmem_enabled to deny"};
}

std::string_view NameOf(Diagnosis::Verdict verdict) {
  return NameFrom(verdict, {"ok", "warn", "fail"});
}

}  // namespace

std::vector<Diagnosis> Diagnose(Config config, Problems problems) {
  Diagnoses found;
  CheckSettings(config, std::move(problems), found);
  found.insert(found.end(),
               {CheckSockets(config), CheckGpus(), CheckCgroup(config), CheckHugePages()});
  found.insert(found.end(), {CheckLockLimit(config), CheckIoUring()});
  if (config.ssd.directories.empty()) {
    found.push_back({"disk rate", kWarn, "there is no SSD tier, so nothing survives a restart",
                     "set ssd_dir in a file and pass that with --config, or set KVTIER_SSD_DIR"});
  }
  for (const std::string& directory : config.ssd.directories) {
    const Diagnoses hung = {
        {"disk rate", kWarn,
         fmt::format("the test of {} did not end within {} s", directory, kLongestDiskTest.count()),
         "check the disk for errors, or choose another ssd_dir"}};
    std::ranges::move(
        UnlessHung(kLongestDiskTest, [directory] { return CheckDisk(directory); }).value_or(hung),
        std::back_inserter(found));
  }
  return found;
}

std::string DiagnosesAsText(const std::vector<Diagnosis>& diagnoses) {
  std::string text;
  for (const Diagnosis& one : diagnoses) {
    text += fmt::format("{:<6}{:<12}{}\n", NameOf(one.verdict), one.check, OneLine(one.finding));
    if (!one.fix.empty()) text += fmt::format("{:<18}Fix: {}\n", "", one.fix);
  }
  return text;
}

std::string DiagnosesAsJson(const std::vector<Diagnosis>& diagnoses) {
  nlohmann::ordered_json json;
  for (const Diagnosis& one : diagnoses) {
    json["checks"].push_back({{"name", one.check},
                              {"verdict", NameOf(one.verdict)},
                              {"finding", one.finding},
                              {"fix", one.fix}});
  }
  return json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

}  // namespace kvtier::daemon
