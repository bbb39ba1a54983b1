#include "daemon/ledger.h"

#include <fmt/format.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include "base/errors.h"
#include "base/runtime_dir.h"
#include "base/sha256.h"
#include "base/thread_pool.h"
#include "daemon/log.h"
#include "daemon/waiting.h"
#include "storage/small_file.h"
#include "storage/ssd/checksum.h"
#include "storage/ssd/index_records.h"

namespace kvtier::daemon {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMagic = "KVTGEN1\n";
constexpr std::chrono::seconds kWatchPeriod{1};
constexpr std::chrono::milliseconds kAskPeriod{50};

bool IsOwnDirectory(const char* path) {
  struct stat info {};
  return path != nullptr && *path == '/' && stat(path, &info) == 0 && info.st_uid == geteuid();
}

// The machine counts because a home directory may be shared by a whole cluster.
std::string FileNameFor(const std::string& runtime_dir) {
  std::error_code ignored;
  const std::string machine =
      ReadSmallFile("/etc/machine-id").value_or(std::nullopt).value_or(std::string());
  const Digest name = Sha256(machine + fs::canonical(runtime_dir, ignored).string());
  return fmt::format("generations-{:02x}", fmt::join(name.begin(), name.begin() + 8, ""));
}

absl::Status CheckOwner(const fs::path& file) {
  if (!BelongsToAnotherUser(file.parent_path())) return absl::OkStatus();
  return Error(Code::kPermissionDenied, "{} belongs to another user", file.parent_path().string());
}

// A missing file has no generations. Nor has a stranger's directory, to which none are ever saved.
absl::StatusOr<Generations> Read(const fs::path& path) {
  if (!CheckOwner(path).ok()) return Generations();
  KVTIER_ASSIGN_OR_RETURN(const std::optional<std::string> content, ReadSmallFile(path));
  if (!content) return Generations();
  std::string_view bytes = *content;
  if (StripChecksum(bytes) && bytes.starts_with(kMagic)) {
    if (auto found = Generations::Decode(bytes.substr(kMagic.size()))) return *std::move(found);
  }
  return Error(Code::kDataLoss, "{} is damaged", path.string());
}

// Tells cheaply whether a file has changed.
std::string StampOf(const fs::path& path) {
  struct stat info {};
  stat(path.c_str(), &info);
  return fmt::format("{} {} {}.{}", info.st_ino, info.st_size, info.st_mtim.tv_sec,
                     info.st_mtim.tv_nsec);
}

// One of the ledger's files, and what is known of it.
struct File {
  bool IsCurrent(uint64_t wanted) const { return version == wanted && stamp == StampOf(path); }

  // Keeps what else the file holds, so that two daemons that come to share it lose nothing.
  absl::Status Update(Generations generations, uint64_t wanted) {
    if (version == wanted) Log(Level::kWarning, "{} was deleted or replaced", path.string());
    version = 0;
    generations.Merge(Read(path).value_or(Generations()));
    KVTIER_RETURN_IF_ERROR(CheckOwner(path));
    KVTIER_RETURN_IF_ERROR(
        ReplaceSmallFile(path, WithChecksum(std::string(kMagic) + generations.Encode())));
    stamp = StampOf(path);
    version = wanted;
    return absl::OkStatus();
  }

  fs::path path;
  uint64_t version = 0;
  std::string stamp;
};

}  // namespace

std::string DefaultStateDir() {
  if (const char* dir = std::getenv("XDG_STATE_HOME"); dir != nullptr && *dir == '/')
    return fmt::format("{}/kvtier", dir);
  // HOME may be unset, or still that of whoever changed the user.
  const char* variable = std::getenv("HOME");
  const passwd* user = variable == nullptr ? getpwuid(geteuid()) : nullptr;
  const std::string home = variable != nullptr ? variable : user != nullptr ? user->pw_dir : "";
  const auto is_own = [home] { return IsOwnDirectory(home.c_str()); };
  if (UnlessHung(kTimeToLookAtDisk, is_own).value_or(true)) return home + "/.local/state/kvtier";
  return fmt::format("/var/tmp/kvtier-{}", geteuid());
}

Ledger::Ledger(const std::string& state_dir, const std::string& runtime_dir)
    : home_(fs::path(state_dir) / FileNameFor(runtime_dir)),
      copy_(fs::path(runtime_dir) / "kvtier.generations") {
  Load();
  thread_ = std::thread([this] { Run(); });
}

Ledger::~Ledger() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  changed_.NotifyAll();
  thread_.join();
}

void Ledger::Load() {
  const absl::StatusOr<Generations> at_home =
      UnlessHung(2 * kTimeToLookAtDisk, [path = home_] {
        return Read(path);
      }).value_or(Error(Code::kUnavailable, "the disk of {} does not answer", home_.string()));
  const Generations copied = Read(copy_).value_or(Generations());
  Merge(copied);
  if (at_home.ok()) return Merge(*at_home);
  const bool has_copy = copied != Generations();
  Log(Level::kError, "{}; {}", Message(at_home.status()),
      has_copy ? "using the copy in the runtime directory"
               : "every model counts as invalidated, since it is unknown which ones were");
  if (!has_copy) Raise("", kOneInvalidation);
}

uint64_t Ledger::GenerationOf(std::string_view model) const {
  const Lock lock(mutex_);
  return generations_.Of(model);
}

Generations Ledger::Copy() const {
  const Lock lock(mutex_);
  return generations_;
}

void Ledger::Raise(std::string_view model, uint64_t step) {
  const Lock lock(mutex_);
  generations_.Raise(model, step, std::chrono::system_clock::now());
  ++version_;
  changed_.NotifyAll();
}

void Ledger::Merge(const Generations& other) {
  const Lock lock(mutex_);
  if (!generations_.Merge(other)) return;
  ++version_;
  changed_.NotifyAll();
}

absl::Status Ledger::Save(absl::FunctionRef<bool()> give_up) {
  const Lock lock(mutex_);
  for (const uint64_t wanted = version_; tried_version_ < wanted;) {
    if (give_up())
      return Error(Code::kDeadlineExceeded, "the disk of {} does not answer", home_.string());
    changed_.Wait(mutex_, Clock::now() + kAskPeriod);
  }
  return health_;
}

absl::Status Ledger::health() const {
  const Lock lock(mutex_);
  return health_;
}

void Ledger::Run() {
  NameThisThread("kvtier-ledger");
  File home{home_};
  File copy{copy_};
  while (true) {
    uint64_t version = 0;
    {
      const Lock lock(mutex_);
      const Time next_look = Clock::now() + kWatchPeriod;
      while (!stopping_ && tried_version_ == version_ && changed_.Wait(mutex_, next_look)) {
      }
      if (stopping_) return;
      version = version_;
    }
    if (version == 0) continue;
    if (!copy.IsCurrent(version)) copy.Update(Copy(), version).IgnoreError();
    absl::Status status;
    if (!home.IsCurrent(version)) {
      status = CreatePrivateDirectory(home_.parent_path());
      if (status.ok()) status = home.Update(Copy(), version);
    }
    if (!status.ok()) {
      status = Error(Code::kUnavailable, "{}; mend that, or choose another --state-dir",
                     Message(status));
    }
    const Lock lock(mutex_);
    if (std::exchange(health_, status) != status && !status.ok())
      Log(Level::kError, "invalidations and clears cannot be saved: {}", Message(status));
    tried_version_ = version;
    changed_.NotifyAll();
  }
}

}  // namespace kvtier::daemon
