#include "daemon/machine.h"

#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <fstream>

#include "absl/strings/str_split.h"
#include "base/errors.h"
#include "base/size_text.h"
#include "daemon/cache/types.h"
#include "storage/extent.h"
#include "storage/ssd/budget.h"
#include "storage/ssd/directories.h"

namespace kvtier::daemon {
namespace {

namespace fs = std::filesystem;

// What the daemon takes beside its RAM tier while it holds no segments.
constexpr Bytes kOverhead = MiB(64);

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
  bool may_hold_store = false;
};

// A directory that does not exist yet lies on the disk of its nearest ancestor that does.
absl::Status AddToItsDisk(const std::string& directory, std::map<dev_t, Disk>& disks) {
  std::error_code error;
  fs::path existing = fs::absolute(directory, error);
  struct stat info {};
  while (stat(existing.c_str(), &info) != 0 && existing.has_relative_path())
    existing = existing.parent_path();
  if (!S_ISDIR(info.st_mode))
    return Error(Code::kFailedPrecondition, "{} is not a directory", existing.string());
  struct statvfs space {};
  if (statvfs(existing.c_str(), &space) != 0)
    return SystemError(errno, "cannot read the free space in {}", existing.string());
  if ((space.f_flag & ST_RDONLY) != 0) {
    return Error(Code::kFailedPrecondition,
                 "{0} is read-only; for the service, create it and add ReadWritePaths={0} with "
                 "systemctl edit kvtier",
                 directory);
  }
  Disk& disk = disks[info.st_dev];
  disk.directory = directory;
  ++disk.directories;
  disk.size = Bytes(space.f_frsize) * space.f_blocks;
  disk.free = Bytes(space.f_frsize) * space.f_bavail;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory, error)) {
    if (!entry.path().filename().string().starts_with("kvtier.")) continue;
    const Bytes allocated = AllocatedSize(entry.path());
    disk.stored += allocated;
    if (std::error_code gone; entry.path().filename() == kDataFileName)
      disk.data += std::min(allocated, Bytes(entry.file_size(gone)));
    disk.may_hold_store = true;
  }
  if (error == std::errc::permission_denied) disk.may_hold_store = true;
  return absl::OkStatus();
}

// The least budget from which no stored segment is evicted to make room for the index's share.
Bytes BudgetThatKeeps(Bytes stored, Bytes data, size_t directories) {
  for (Bytes total = RoundUp(stored, MiB(1));; total += MiB(1)) {
    const absl::StatusOr<SsdBudget> parts = SsdBudget::Divide(total, directories);
    if (data == Bytes(0) || (parts.ok() && parts->data >= data)) return total;
  }
}

// Half of the room, in which the store's own files count as free, so that it is the same after a
// restart. It is never less than what is stored: only a chosen budget may cut a store down.
absl::Status FitDefaultBudget(const std::map<dev_t, Disk>& disks, Config& config) {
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
  const Bytes keeps = BudgetThatKeeps(stored, data, ssd.directories.size());
  // As after "kvtier limits". Refusing would keep a service down after its next restart.
  if (stored > ssd.budget) {
    config.warning = fmt::format(
        "{} holds {}, more than the default --ssd of {}, and keeps that size; set --ssd to choose "
        "one",
        ssd.directories.front(), FormatSize(stored), FormatSize(ssd.budget));
    Adjust(config.given.at("ssd"), ssd.budget, keeps, "raised to keep what is stored");
    return absl::OkStatus();
  }
  if (budget == ssd.budget) return absl::OkStatus();
  budget = std::min(ssd.budget, std::max(RoundDown(budget, MiB(1)), keeps));
  if (!SsdBudget::Divide(budget, ssd.directories.size()).ok()) {
    config.warning = fmt::format("no SSD tier: {} has no room above --min-free {}",
                                 ssd.directories.front(), FormatSize(ssd.min_free));
    ssd.directories.clear();
    budget = Bytes(0);
  }
  Adjust(config.given.at("ssd"), ssd.budget, budget, "lowered for the room on the disk");
  return absl::OkStatus();
}

}  // namespace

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

absl::Status FitRam(const std::optional<MemoryLimit>& cgroup, Config& config) {
  Given& given = config.given.at("ram");
  const Bytes installed = Bytes(sysconf(_SC_PAGESIZE)) * sysconf(_SC_PHYS_PAGES);
  const bool confined = cgroup && cgroup->size < installed;
  const Bytes limit = confined ? cgroup->size : installed;
  // The codec's buffers hold one window of writes.
  const Bytes overhead =
      kOverhead + (config.ssd.codec == SsdCodec::kNone
                       ? Bytes(0)
                       : CacheConfig::For(std::min(config.ram, limit), {}, {}).io_window);
  const Bytes room = limit - std::min(limit, overhead);
  // The other half is for the segments' metadata and the running calls.
  const Bytes share = std::max(RoundDown(room / 2, MiB(1)), MiB(1));
  if (!given.chosen && share < config.ram) {
    Adjust(given, config.ram, share,
           fmt::format("lowered for the {} of {}", FormatSize(limit),
                       confined ? cgroup->file : "this machine"));
  }
  if (config.ram > installed) {
    return Invalid("{} {} is more than this machine's {} of memory; lower it", given.source,
                   FormatSize(config.ram), FormatSize(installed));
  }
  if (!confined || config.ram <= room) return absl::OkStatus();
  return Invalid(
      "{} {} and the daemon's own {} are more than the cgroup's limit of {} in {}; lower the one "
      "or raise the other",
      given.source, FormatSize(config.ram), FormatSize(overhead), FormatSize(limit), cgroup->file);
}

absl::Status FitSsd(Config& config) {
  const SsdConfig& ssd = config.ssd;
  if (ssd.directories.empty()) return absl::OkStatus();
  std::map<dev_t, Disk> disks;
  for (const std::string& directory : ssd.directories) {
    KVTIER_RETURN_IF_ERROR(
        Within(config.given.at("ssd-dir").source, AddToItsDisk(directory, disks)));
  }
  const Given& given = config.given.at("ssd");
  if (!given.chosen) return FitDefaultBudget(disks, config);
  KVTIER_RETURN_IF_ERROR(
      Within(given.source, SsdBudget::Divide(ssd.budget, ssd.directories.size()).status()));
  for (const auto& [device, disk] : disks) {
    const Bytes needed = ssd.budget / ssd.directories.size() * disk.directories;
    // A disk that others have filled since must not stop a restart.
    if (disk.may_hold_store ? needed <= disk.size : needed + ssd.min_free <= disk.free) continue;
    return Error(Code::kFailedPrecondition,
                 "{} {} is more than the {} free in {}, less --min-free {}; lower it or choose "
                 "another --ssd-dir",
                 given.source, FormatSize(ssd.budget), FormatSize(disk.free + disk.stored),
                 disk.directory, FormatSize(ssd.min_free));
  }
  return absl::OkStatus();
}

}  // namespace kvtier::daemon
