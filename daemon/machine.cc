#include "daemon/machine.h"

#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <fstream>

#include "absl/strings/str_split.h"
#include "base/errors.h"
#include "base/size_text.h"
#include "daemon/cache/types.h"
#include "daemon/waiting.h"
#include "storage/extent.h"
#include "storage/small_file.h"
#include "storage/ssd/budget.h"
#include "storage/ssd/directory.h"

namespace kvtier::daemon {
namespace {

namespace fs = std::filesystem;

// What the daemon takes beside its RAM tier while it holds no segments.
constexpr Bytes kOverhead = MiB(64);
// For each segment that it holds, and each that the policy remembers.
constexpr Bytes kMetadataPerSegment{300};
// An allowance for a CUDA context's host memory.
constexpr Bytes kPerGpu = MiB(200);
// A page table has 8 bytes for each page.
constexpr uint64_t kRamPerPageTableByte = kPageSize.count() / 8;
// The default of --max-segments is not lowered so far that RAM could not be filled with these.
constexpr Bytes kSmallUsualSegment = KiB(64);

// /proc/self/cgroup names a hierarchy by its controllers, of which v2 lists none.
std::optional<fs::path> OwnCgroup(const fs::path& root, const std::string& controller) {
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() < 3) continue;
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    if (std::ranges::count(controllers, controller) > 0) return fields[2];
  }
  return std::nullopt;
}

void Tighten(const fs::path& cgroup, std::optional<MemoryLimit>& limit) {
  for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
    uint64_t size = 0;
    if (std::ifstream(cgroup / name) >> size && (!limit || Bytes(size) < limit->size))
      limit = {Bytes(size), cgroup / name};
  }
}

void Adjust(Given& given, Bytes& size, Bytes fitted, std::string_view how) {
  size = fitted;
  given.values = {fmt::format("{}MiB", fitted / MiB(1))};
  given.origin = fmt::format("default, {}", how);
}

// A file system, and the store's part in it.
struct Disk {
  std::string directory;  // One of those on it.
  size_t directories = 0;
  Bytes size;
  Bytes free;
  Bytes stored;
  Bytes data;  // The part of that in data files.
  bool is_memory = false;
  bool looks_unmounted = false;
};

using Disks = std::map<dev_t, Disk>;

// A directory that does not exist yet lies on the disk of its nearest ancestor that does. A disk
// that cannot be used now gives kUnavailable.
absl::Status AddToItsDisk(const std::string& directory, Disks& disks) {
  KVTIER_RETURN_IF_ERROR(CheckMounted(directory));
  const fs::path existing = NearestExisting(directory);
  struct stat info {};
  struct statfs space {};
  const bool seen = stat(existing.c_str(), &info) == 0 && statfs(existing.c_str(), &space) == 0;
  if (seen && !S_ISDIR(info.st_mode))
    return Error(Code::kFailedPrecondition, "{} is not a directory", existing.string());
  if (seen && (space.f_flags & ST_RDONLY) != 0) {
    return Error(Code::kUnavailable,
                 "{0} is read-only; for the service, create it and add ReadWritePaths={0} with "
                 "systemctl edit kvtier",
                 directory);
  }
  if (!seen || access(existing.c_str(), W_OK | X_OK) != 0)
    return absl::UnavailableError(
        SystemError(errno, "cannot write in {}", existing.string()).message());
  Disk& disk = disks[info.st_dev];
  disk.directory = directory;
  ++disk.directories;
  disk.size = Bytes(space.f_frsize) * space.f_blocks;
  disk.free = Bytes(space.f_frsize) * space.f_bavail;
  // A mount point that has nothing on it is empty and, unlike a directory of the daemon's, not
  // private.
  if (std::error_code unreadable;
      fs::is_empty(existing, unreadable) && (info.st_mode & S_IXOTH) != 0)
    disk.looks_unmounted = true;
  disk.is_memory = space.f_type == TMPFS_MAGIC;
  std::error_code error;
  for (fs::directory_iterator next(directory, error); next != fs::directory_iterator();
       next.increment(error)) {
    if (!next->path().filename().string().starts_with("kvtier.")) continue;
    const Bytes allocated = AllocatedSize(next->path());
    disk.stored += allocated;
    if (std::error_code gone; next->path().filename() == kDataFileName)
      disk.data += std::min(allocated, Bytes(next->file_size(gone)));
  }
  return absl::OkStatus();
}

// The disks that can be used now. Each of the others gets a warning.
absl::StatusOr<Disks> UsableDisks(Config& config) {
  const auto look = [directories = config.ssd.directories] {
    std::pair<Disks, Problems> found;
    for (const std::string& directory : directories)
      found.second.push_back(AddToItsDisk(directory, found.first));
    return found;
  };
  const auto [disks, problems] =
      UnlessHung(kTimeToLookAtDisk, look)
          .value_or(
              std::pair(Disks(), Problems{absl::UnavailableError("its disk does not answer")}));
  for (const absl::Status& problem : problems) {
    if (problem.ok()) continue;
    if (!absl::IsUnavailable(problem)) return Within(config.given.at("ssd-dir").source, problem);
    config.warnings.push_back(
        fmt::format("{} cannot be used now: {}",
                    config.ssd.directories.size() == 1 ? "the SSD tier" : "a store of the SSD tier",
                    Message(problem)));
  }
  return disks;
}

// Half of the room, in which the store's own files count as free, so that it is the same after a
// restart. It is never less than what is stored: only a chosen budget may cut a store down.
absl::Status FitDefaultBudget(const Disks& disks, Config& config) {
  SsdConfig& ssd = config.ssd;
  Bytes budget = ssd.budget;
  Bytes stored;
  Bytes data;
  for (const auto& [device, disk] : disks) {
    const Bytes room = disk.free + disk.stored - std::min(disk.free + disk.stored, ssd.min_free);
    budget = std::min(budget, room / 2 / disk.directories * ssd.directories.size());
    stored += disk.stored;
    data += disk.data;
  }
  const size_t count = ssd.directories.size();
  const Bytes keeps =
      RoundUp(data == Bytes(0) ? stored : std::max(stored, ShareThatKeeps(data, {}, {})), MiB(1));
  // As after "kvtier limits". Refusing would keep a service down after its next restart.
  if (stored > ssd.budget) {
    config.warnings.push_back(fmt::format(
        "{} holds {}, more than the default --ssd of {}, and keeps that size; set --ssd to choose "
        "one",
        ssd.directories.front(), FormatSize(stored), FormatSize(ssd.budget)));
    Adjust(config.given.at("ssd"), ssd.budget, keeps, "raised to keep what is stored");
    return absl::OkStatus();
  }
  if (budget == ssd.budget) return absl::OkStatus();
  budget = std::min(ssd.budget, std::max(RoundDown(budget, MiB(1)), keeps));
  if (!CheckBudget(budget, count).ok()) {
    config.warnings.push_back(fmt::format("no SSD tier: {} has no room above --min-free {}",
                                          ssd.directories.front(), FormatSize(ssd.min_free)));
    ssd.directories.clear();
    budget = Bytes(0);
  }
  Adjust(config.given.at("ssd"), ssd.budget, budget, "lowered for the room on the disk");
  return absl::OkStatus();
}

// Keeps the segments' metadata within `room`.
absl::Status FitSegments(Bytes room, const MemoryLimit& cgroup, Config& config) {
  const Bytes each = kMetadataPerSegment * (config.policy.kind == PolicyKind::kLru ? 1 : 2);
  Given& given = config.given.at("max-segments");
  if (config.max_segments <= room / each) return absl::OkStatus();
  if (!given.chosen()) {
    config.max_segments = room / each;
    given.values = {std::to_string(config.max_segments)};
    given.origin =
        fmt::format("default, lowered for the {} of {}", FormatSize(cgroup.size), cgroup.file);
    return absl::OkStatus();
  }
  const Bytes index = config.ssd.directories.empty()
                          ? Bytes(0)
                          : SsdBudget::Divide(std::max(config.ssd.budget, kSmallestShare)).index;
  if (CacheConfig::For(config.ram, {{.index = index}}).max_entries <= room / each)
    return absl::OkStatus();
  return Invalid(
      "{} {} can take {}, and the cgroup's limit of {} in {} leaves {}; lower it to {}, or lower "
      "--ram",
      given.source, config.max_segments, FormatSize(each * config.max_segments),
      FormatSize(cgroup.size), cgroup.file, FormatSize(room), room / each);
}

absl::Status FitMemory(const std::optional<MemoryLimit>& cgroup, size_t gpus, Config& config) {
  Given& given = config.given.at("ram");
  const Bytes installed = Bytes(sysconf(_SC_PAGESIZE)) * sysconf(_SC_PHYS_PAGES);
  const bool confined = cgroup && cgroup->size < installed;
  const Bytes limit = confined ? cgroup->size : installed;
  // The codec's buffers hold each store's window of writes.
  const size_t stores = std::max<size_t>(config.ssd.directories.size(), 1);
  const Bytes buffers =
      CacheConfig::For(std::min(config.ram, limit), std::vector<StoreSize>(stores)).write_window *
      stores;
  const Bytes overhead = kOverhead + kPerGpu * (config.gpu.copy == GpuCopy::kHost ? 0 : gpus) +
                         (config.ssd.codec == SsdCodec::kNone ? Bytes(0) : buffers);
  const Bytes room = limit - std::min(limit, overhead);
  // The other half is for the segments' metadata and the running calls.
  const Bytes share = std::max(RoundDown(room / 2, MiB(1)), MiB(1));
  if (!given.chosen() && share < config.ram) {
    Adjust(given, config.ram, share,
           fmt::format("lowered for the {} of {}", FormatSize(limit),
                       confined ? cgroup->file : "this machine"));
  }
  if (config.ram > installed) {
    return Invalid("{} {} is more than this machine's {} of memory; lower it", given.source,
                   FormatSize(config.ram), FormatSize(installed));
  }
  if (!confined) return absl::OkStatus();
  const Bytes beside = overhead + config.ram / kRamPerPageTableByte;
  const Bytes least_metadata =
      kMetadataPerSegment * 2 *
      std::min<uint64_t>(config.max_segments, 16 + config.ram / kSmallUsualSegment);
  if (config.ram + beside + least_metadata <= limit)
    return FitSegments(limit - config.ram - beside, *cgroup, config);
  return Invalid(
      "{} {} and the daemon's own {} are more than the cgroup's limit of {} in {}; lower the one "
      "or raise the other",
      given.source, FormatSize(config.ram), FormatSize(beside + least_metadata), FormatSize(limit),
      cgroup->file);
}

}  // namespace

size_t VisibleGpus() {
  size_t count = 0;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator("/dev", ignored)) {
    const std::string name = entry.path().filename();
    count += name.starts_with("nvidia") && std::isdigit(name[6]) != 0 ? 1 : 0;
  }
  return count;
}

std::optional<MemoryLimit> CgroupMemoryLimit(const fs::path& root) {
  std::optional<MemoryLimit> limit;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, ' ');
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    if (type != "cgroup2" && (type != "cgroup" || fields.back().find("memory") == line.npos))
      continue;
    const std::optional<fs::path> own = OwnCgroup(root, type == "cgroup" ? "memory" : "");
    if (!own) continue;
    // In a container, the mount shows only a part of the hierarchy.
    const fs::path below_mount = own->lexically_relative(fields[3]);
    if (below_mount.string().starts_with("..")) continue;
    fs::path cgroup = root / fs::path(fields[4]).relative_path();
    Tighten(cgroup, limit);
    for (const fs::path& child : below_mount) Tighten(cgroup /= child, limit);
  }
  return limit;
}

absl::Status FitRam(const std::optional<MemoryLimit>& cgroup, size_t gpus, Config& config) {
  Given& copy = config.given.at("gpu-copy");
  if (Config tried = config; gpus > 0 && !copy.chosen() && config.gpu.pool == Bytes(0) &&
                             !FitMemory(cgroup, gpus, tried).ok()) {
    config.gpu.copy = GpuCopy::kHost;
    copy.values = {"host"};
    copy.origin = "default, changed for the memory limit";
    config.warnings.push_back(fmt::format(
        "the memory limit has no room for CUDA contexts on {} GPUs, so --gpu-copy is host", gpus));
  }
  return FitMemory(cgroup, gpus, config);
}

absl::Status FitSsd(Config& config) {
  const SsdConfig& ssd = config.ssd;
  if (ssd.directories.empty()) return absl::OkStatus();
  if (ssd.directories.size() > kMaxStores) {
    return Invalid("{}: {} directories are named, and the limit is {}",
                   config.given.at("ssd-dir").source, ssd.directories.size(), kMaxStores);
  }
  const Given& given = config.given.at("ssd");
  KVTIER_RETURN_IF_ERROR(Within(given.source, CheckBudget(ssd.budget, ssd.directories.size())));
  KVTIER_ASSIGN_OR_RETURN(const Disks disks, UsableDisks(config));
  const bool has_store =
      std::ranges::any_of(disks, [](const auto& disk) { return disk.second.data > Bytes(0); });
  for (const auto& [device, disk] : disks) {
    if (disk.is_memory) {
      config.warnings.push_back(fmt::format(
          "{} is on a tmpfs, so the SSD tier takes memory and ends with a reboot", disk.directory));
    }
    const Bytes needed = ssd.budget / ssd.directories.size() * disk.directories;
    if (!given.chosen() || needed + ssd.min_free <= disk.free + disk.stored) continue;
    const std::string lack =
        fmt::format("{} {} is more than the {} free in {}, less --min-free {}", given.source,
                    FormatSize(ssd.budget), FormatSize(disk.free + disk.stored), disk.directory,
                    FormatSize(ssd.min_free));
    // A disk that is missing, or one that is added and too small, must not stop the others.
    if (needed > disk.size && (disk.looks_unmounted || (has_store && disk.data == Bytes(0)))) {
      config.warnings.push_back(lack + "; that store waits for a larger disk to be mounted there");
      continue;
    }
    // Nor must a dead disk that has been left out, whose share now falls to the others. A budget
    // that no number of such disks could have held is a mistake.
    if (const Bytes room = disk.free + disk.stored;
        needed > disk.size && disk.data > Bytes(0) && ssd.budget / kMaxStores <= disk.size) {
      const Bytes share =
          std::max(room - std::min(room, ssd.min_free), disk.stored) / disk.directories;
      config.ssd.budget =
          std::max(RoundDown(share, MiB(1)), kSmallestShare) * ssd.directories.size();
      config.warnings.push_back(
          fmt::format("{}; the SSD tier takes {}", lack, FormatSize(ssd.budget)));
      continue;
    }
    if (needed > disk.size)
      return Error(Code::kFailedPrecondition, "{}; lower it or choose another --ssd-dir", lack);
    config.warnings.push_back(lack + "; the SSD tier turns read-only when it gets there");
  }
  return given.chosen() ? absl::OkStatus() : FitDefaultBudget(disks, config);
}

}  // namespace kvtier::daemon
