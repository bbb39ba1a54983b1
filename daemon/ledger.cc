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

namespace kvtier::daemon {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMagic = "KVTGEN1\n";
constexpr std::chrono::seconds kWatchPeriod{1};
constexpr std::chrono::milliseconds kAskPeriod{50};

constexpr const char* kNoteInStore = "kvtier.manifest.ledger";

// A read-only or hung disk may hold a ledger and may recover, so it is no reason to look elsewhere.
bool IsOpenToUser(const fs::path& dir) {
  const auto look = [dir] {
    return access(NearestExisting(dir).c_str(), W_OK | X_OK) == 0 || errno != EACCES;
  };
  return dir.is_absolute() && UnlessHung(kTimeToLookAtDisk, look).value_or(true);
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

// For a damaged file.
Generations AllInvalidated(const absl::Status& why) {
  Log(Level::kError, "{}; every model counts as invalidated, since it is unknown which ones were",
      Message(why));
  Generations all;
  all.Raise("", kOneInvalidation, std::chrono::system_clock::now());
  return all;
}

// Tells cheaply whether a file has changed. Empty if it is missing.
std::string StampOf(const fs::path& path) {
  struct stat info {};
  if (stat(path.c_str(), &info) != 0) return "";
  return fmt::format("{} {} {}.{}", info.st_ino, info.st_size, info.st_mtim.tv_sec,
                     info.st_mtim.tv_nsec);
}

// One of the ledger's files, and what is known of it.
struct File {
  bool IsCurrent(uint64_t wanted) const {
    return version == wanted && !stamp.empty() && stamp == StampOf(path);
  }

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
  // Both variables may still be those of whoever changed the user.
  if (const char* base = std::getenv("XDG_STATE_HOME"); base != nullptr) {
    if (const fs::path dir = fs::path(base) / "kvtier"; IsOpenToUser(dir)) return dir;
  }
  const char* variable = std::getenv("HOME");
  const passwd* user = variable == nullptr ? getpwuid(geteuid()) : nullptr;
  const fs::path home = variable != nullptr ? variable : user != nullptr ? user->pw_dir : "";
  if (const fs::path dir = home / ".local/state/kvtier"; IsOpenToUser(dir)) return dir;
  return fmt::format("/var/tmp/kvtier-{}", geteuid());
}

Ledger::Ledger(const std::string& state_dir, const std::string& runtime_dir)
    : home_(fs::absolute(state_dir) / FileNameFor(runtime_dir)),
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
  if (copied != Generations())
    return Log(Level::kError, "{}; using the copy in the runtime directory",
               Message(at_home.status()));
  if (absl::IsDataLoss(at_home.status())) return Merge(AllInvalidated(at_home.status()));
  Log(Level::kError, "{}; until it can be read, nothing from before this start is trusted",
      Message(at_home.status()));
  const Lock lock(mutex_);
  unread_ = at_home.status();
}

void Ledger::TryToRead() {
  if (const Lock lock(mutex_); unread_.ok() || read_late_) return;
  absl::StatusOr<Generations> found = Read(home_);
  if (absl::IsDataLoss(found.status())) found = AllInvalidated(found.status());
  const Lock lock(mutex_);
  if (found.ok()) read_late_ = *std::move(found);
}

absl::Status Ledger::unread() const {
  const Lock lock(mutex_);
  return unread_;
}

bool Ledger::CatchUp() {
  const Lock lock(mutex_);
  if (!read_late_) return false;
  if (generations_.Merge(*std::exchange(read_late_, std::nullopt))) ++version_;
  unread_ = absl::OkStatus();
  return true;
}

Generations Ledger::ReadFormer(const std::string& directory) const {
  const std::optional<std::string> former =
      ReadSmallFile(fs::path(directory) / kNoteInStore).value_or(std::nullopt);
  if (!former || *former == home_.string()) return {};
  const absl::StatusOr<Generations> found = Read(*former);
  if (absl::IsDataLoss(found.status())) return AllInvalidated(found.status());
  if (!found.ok())
    Log(Level::kWarning, "the SSD tier's former ledger: {}", Message(found.status()));
  return found.value_or(Generations());
}

absl::Status Ledger::NameIn(const std::string& directory) const {
  const fs::path note = fs::path(directory) / kNoteInStore;
  if (ReadSmallFile(note).value_or(std::nullopt) == home_.string()) return absl::OkStatus();
  return ReplaceSmallFile(note, home_.string());
}

uint64_t Ledger::GenerationOf(const NamespaceRecord& space) const {
  const Lock lock(mutex_);
  return generations_.Of(space.model, space.tenant);
}

uint64_t Ledger::TenantClears() const {
  const Lock lock(mutex_);
  return generations_.TenantClears();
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

void Ledger::ClearTenant(std::string_view tenant, std::string_view model) {
  const Lock lock(mutex_);
  generations_.ClearTenant(tenant, model, std::chrono::system_clock::now());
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
  if (!health_.ok()) ++version_;  // The answer must be that of a new try.
  changed_.NotifyAll();
  for (const uint64_t wanted = version_; tried_version_ < wanted;) {
    if (give_up())
      return Error(Code::kDeadlineExceeded, "the disk of {} does not answer", home_.string());
    changed_.Wait(mutex_, Clock::now() + kAskPeriod);
  }
  return health_;
}

absl::Status Ledger::health() const {
  const Lock lock(mutex_);
  return unread_.ok() ? health_ : unread_;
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
    TryToRead();
    if (version == 0) continue;
    if (!copy.IsCurrent(version)) copy.Update(Copy(), version).IgnoreError();
    absl::Status status = unread();  // Writing would lose what it holds.
    if (status.ok() && !home.IsCurrent(version)) {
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
