// Converts directories that format 1's daemon wrote; client/python/tests/test_upgrade.py made them.
#include "storage/ssd/unstripe.h"

#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <set>

#include "storage/ssd/checksum.h"
#include "storage/ssd/directory.h"
#include "storage/ssd/index.h"
#include "tests/faults/soak.h"
#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"

namespace kvtier {
namespace {

namespace fs = std::filesystem;

using Rows = std::set<std::pair<std::string, bool>>;  // Keys, and whether they are pinned.

class OldStore {
 public:
  OldStore(const std::string& name, size_t directories, Bytes budget) : name_(name) {
    const std::string archive = KVTIER_SOURCE_DIR "/tests/storage/format1.tar.xz";
    REQUIRE(RunProgram({"/bin/tar", "xf", archive, "-C", dir_.path(), name}).code == 0);
    config_.budget = budget;
    for (size_t disk = 0; disk < directories; ++disk)
      config_.directories.push_back(dir_ / ("copy/disk" + std::to_string(disk)));
    Reset();
  }

  void Reset() {
    fs::remove_all(dir_ / "copy");
    fs::copy(dir_ / name_, dir_ / "copy", fs::copy_options::recursive);
  }

  // All that the daemon does to the files before it serves from them.
  absl::Status Upgrade() const {
    for (const std::string& path : config_.directories) {
      KVTIER_RETURN_IF_ERROR(Unstripe(path, config_, [] { return false; }));
      KVTIER_ASSIGN_OR_RETURN(const Directory directory, Directory::Open(path));
      KVTIER_RETURN_IF_ERROR(SsdIndex::Open(directory.path / kIndexFileName, share()).status());
    }
    return absl::OkStatus();
  }

  // A start that leaves one directory out. Any of the others may stay out of service.
  void StartWithout(size_t missing) const {
    SsdConfig config = config_;
    config.directories.erase(config.directories.begin() + static_cast<ptrdiff_t>(missing));
    for (const std::string& path : config.directories) {
      if (Unstripe(path, config, [] { return false; }).ok()) Must(Directory::Open(path));
    }
  }

  fs::path Disk(size_t number) const { return config_.directories[number]; }

  // Upgrades in another process, and kills that with SIGKILL just before its change to a file with
  // this number. Checks the budget before every change. Returns false if the upgrade ends first.
  bool KillBeforeChange(size_t number) const {
    const pid_t child = fork();
    if (child == 0) {
      ptrace(PTRACE_TRACEME);
      raise(SIGSTOP);
      _exit(Upgrade().ok() ? 0 : 1);
    }
    int status = 0;
    waitpid(child, &status, 0);
    ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL);
    Bytes most;
    for (size_t seen = 0; WIFSTOPPED(status); waitpid(child, &status, 0)) {
      if (IsAboutToChangeAFile(child)) {
        most = std::max(most, Used());
        if (seen++ == number) kill(child, SIGKILL);
      }
      ptrace(PTRACE_SYSCALL, child, 0, 0);
    }
    REQUIRE(most <= config_.budget);
    REQUIRE((WIFSIGNALED(status) ? WTERMSIG(status) == SIGKILL : WEXITSTATUS(status) == 0));
    return WIFSIGNALED(status);
  }

  // Of the first directory's index, which before the upgrade lists everything.
  Rows ListedBefore() {
    Rows rows;
    Scan(config_.directories.front(), [&](const NamespaceRecord&, const SegmentRecord& row) {
      rows.emplace(row.key, row.pinned);
    });
    Reset();
    return rows;
  }

  // The rows whose bytes, in their own directory, have the checksum that format 1 gave them.
  Rows Intact() const {
    Rows rows;
    for (const std::string& path : config_.directories) {
      const Manifest manifest = Must(ReadManifest(path)).value();
      REQUIRE((manifest.version == kFormatVersion && manifest.directory_count == 1));
      const std::string data = ReadFile(path + "/" + kDataFileName);
      Scan(path, [&](const NamespaceRecord& space, const SegmentRecord& row) {
        for (const Extent& extent : row.extents) REQUIRE(extent.end() <= Bytes(data.size()));
        if (manifest.generations.Of(space.model) == space.generation &&
            SegmentChecksum(
                manifest.store_id, {space.digest, space.generation, row.key, row.slot, row.size},
                reinterpret_cast<const std::byte*>(data.data()), row.extents) == row.checksum)
          REQUIRE(rows.emplace(row.key, row.pinned).second);
      });
    }
    return rows;
  }

  Bytes Used() const {
    Bytes total;
    for (const std::string& path : config_.directories) total += DiskUsage(path);
    return total;
  }

 private:
  static bool IsAboutToChangeAFile(pid_t process) {
    __ptrace_syscall_info call{};
    ptrace(PTRACE_GET_SYSCALL_INFO, process, sizeof call, &call);
    const std::set<uint64_t> changes = {SYS_write,  SYS_pwrite64, SYS_ftruncate, SYS_fallocate,
                                        SYS_rename, SYS_unlink,   SYS_fsync,     SYS_fdatasync};
    return call.op == PTRACE_SYSCALL_INFO_ENTRY && changes.contains(call.entry.nr);
  }

  SsdBudget share() const {
    return SsdBudget::Divide(config_.budget / config_.directories.size(), config_.budget);
  }

  void Scan(const std::string& path,
            const std::function<void(const NamespaceRecord&, const SegmentRecord&)>& visit) const {
    std::map<NamespaceRow, NamespaceRecord> spaces;
    Must(Must(SsdIndex::Open(fs::path(path) / kIndexFileName, SsdBudget::Divide(config_.budget)))
             ->Recover({[&](const NamespaceRecord& space) { spaces[space.row] = space; },
                        [&](const SegmentRecord& row) {
                          visit(spaces.at(row.space), row);
                          return true;
                        }}));
  }

  const bench::TempDir dir_ = Must(bench::TempDir::Create());
  const std::string name_;
  SsdConfig config_;
};

TEST_CASE("an upgrade from format 1 that is killed at any point loses nothing and keeps the budget",
          "[soak]") {
  const auto [name, directories, budget] = GENERATE(table<std::string, size_t, Bytes>(
      {{"single", 1, MiB(8)}, {"mixed", 3, MiB(16)}, {"large", 4, MiB(32)}, {"small", 2, MiB(8)}}));
  CAPTURE(name);
  OldStore store(name, directories, budget);
  const Rows before = store.ListedBefore();
  REQUIRE(before.size() >= 5);
  const size_t stride = IsSoak() || directories == 1 ? 1 : 97;
  bool killed = true;
  for (size_t change = 0; killed; change += stride) {
    CAPTURE(change);
    store.Reset();
    killed = store.KillBeforeChange(change);
    store.KillBeforeChange(change / 3);  // The second try is cut short as well.
    store.StartWithout(change % directories);
    Must(store.Upgrade());
    REQUIRE(store.Intact() == before);
    REQUIRE(store.Used() <= budget);
  }
}

TEST_CASE("an upgrade that one disk interrupts loses nothing to a start without that disk") {
  OldStore store("mixed", 3, MiB(16));
  const Rows before = store.ListedBefore();
  const size_t failing = GENERATE(0, 1, 2);
  const fs::path obstacle = store.Disk(failing) / (std::string(kOwnIndexFileName) + ".new");
  fs::create_directories(obstacle / "in the way");
  REQUIRE_FALSE(store.Upgrade().ok());
  store.StartWithout(failing);
  fs::remove_all(obstacle);
  Must(store.Upgrade());
  CHECK(store.Intact() == before);
}

}  // namespace
}  // namespace kvtier
