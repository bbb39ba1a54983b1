#include "daemon/runtime_home.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <unistd.h>

#include <filesystem>

#include "base/errors.h"
#include "base/runtime_dir.h"
#include "base/thread_pool.h"
#include "daemon/log.h"
#include "daemon/waiting.h"
#include "storage/small_file.h"

namespace kvtier::daemon {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::milliseconds kWatchPeriod{500};

std::string LockPath(const std::string& dir) { return dir + "/kvtierd.lock"; }

absl::StatusOr<UniqueFd> OpenAndLock(const std::string& dir, int flags) {
  if (BelongsToAnotherUser(dir)) {
    return Error(
        Code::kPermissionDenied,
        "--runtime-dir {} belongs to another user, who could replace the sockets; choose another",
        dir);
  }
  UniqueFd lock(open(LockPath(dir).c_str(), flags | O_RDWR | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (lock.valid() && flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno != EWOULDBLOCK) return SystemError(errno, "cannot lock --runtime-dir {}", dir);
  return Error(
      Code::kAlreadyExists,
      "--runtime-dir {} is held by another kvtierd; stop that daemon or choose another directory",
      dir);
}

}  // namespace

RuntimeHome::Sockets::Sockets(const std::string& dir)
    : memory(SocketPath(dir, kMemorySocket), SOCK_SEQPACKET, 0660),
      cache(SocketPath(dir, kCacheSocket), SOCK_STREAM, 0660),
      admin(SocketPath(dir, kAdminSocket), SOCK_STREAM, 0600) {}

absl::Status RuntimeHome::Check(const std::string& dir) {
  if (absl::Status lock = OpenAndLock(dir, 0).status(); !absl::IsNotFound(lock))
    KVTIER_RETURN_IF_ERROR(lock);
  if (access(NearestExisting(dir).c_str(), W_OK | X_OK) == 0) return absl::OkStatus();
  return SystemError(errno, "cannot create the sockets in --runtime-dir {}", dir);
}

absl::StatusOr<std::unique_ptr<RuntimeHome>> RuntimeHome::Claim(const std::string& dir) {
  std::unique_ptr<RuntimeHome> home(new RuntimeHome(dir));
  KVTIER_RETURN_IF_ERROR(home->TakeLock());
  return home;
}

absl::Status RuntimeHome::TakeLock() {
  std::error_code error;
  if (fs::create_directories(dir_, error)) fs::permissions(dir_, fs::perms{0750}, error);
  if (error) return SystemError(error.value(), "cannot create --runtime-dir {}", dir_);
  KVTIER_ASSIGN_OR_RETURN(UniqueFd lock, OpenAndLock(dir_, O_CREAT));
  KVTIER_ASSIGN_OR_RETURN(lock_file_, FileState::Of(LockPath(dir_)));
  lock_file_.size = {};
  lock_ = std::move(lock);
  return absl::OkStatus();
}

absl::Status RuntimeHome::Listen() {
  sockets_ = std::make_unique<Sockets>(dir_);
  for (Listener* socket : {&memory(), &cache(), &admin()}) KVTIER_RETURN_IF_ERROR(socket->Bind());
  watcher_ = std::jthread([this](const std::stop_token& stop) {
    NameThisThread("kvtier-sockets");
    while (SleepUnlessStopped(stop, kWatchPeriod)) {
      const absl::Status status = Mend();
      const Lock lock(mutex_);
      if (std::exchange(health_, status) != status && !status.ok())
        Log(Level::kError, "new clients cannot reach this daemon: {}", Message(status));
    }
  });
  return absl::OkStatus();
}

void RuntimeHome::StopListening() {
  watcher_ = {};
  sockets_.reset();
}

absl::Status RuntimeHome::Mend() {
  const auto mend = [](const absl::Status& fault, const auto& make) {
    if (fault.ok()) return fault;
    KVTIER_RETURN_IF_ERROR(Within(Message(fault), make()));
    Log(Level::kWarning, "{}, and has been made again", Message(fault));
    return absl::OkStatus();
  };
  KVTIER_RETURN_IF_ERROR(mend(lock_file_.CheckStillAt(LockPath(dir_)), [&] { return TakeLock(); }));
  absl::Status status;
  for (Listener* socket : {&memory(), &cache(), &admin()})
    status.Update(mend(socket->Check(), [&] { return socket->Bind(); }));
  return status;
}

absl::Status RuntimeHome::health() const {
  const Lock lock(mutex_);
  return health_;
}

}  // namespace kvtier::daemon
