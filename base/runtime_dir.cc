#include "base/runtime_dir.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdlib>

#include "base/errors.h"
#include "base/posix.h"

namespace kvtier {
namespace {

std::string Variable(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? otherwise : value;
}

std::string SystemRuntimeDir() { return Variable("KVTIER_SYSTEM_RUNTIME_DIR", "/run/kvtier"); }

// A daemon that is busy, or closed to this user, is not absent.
bool IsAbsent(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() >= sizeof address.sun_path) return true;
  path.copy(address.sun_path, path.size());
  const UniqueFd probe(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  return connect(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 &&
         (errno == ENOENT || errno == ECONNREFUSED);
}

absl::Status NotRunning(std::string_view where) {
  return Error(Code::kUnavailable,
               "no daemon is running at {}; start kvtierd, as a service with sudo systemctl start "
               "kvtier, or name its --runtime-dir",
               where);
}

}  // namespace

std::string OwnRuntimeDir() {
  if (const std::string dir = Variable("XDG_RUNTIME_DIR"); !dir.empty()) return dir + "/kvtier";
  return geteuid() == 0 ? SystemRuntimeDir() : fmt::format("/tmp/kvtier-{}", geteuid());
}

std::string DefaultRuntimeDir() { return Variable("KVTIER_RUNTIME_DIR"); }

absl::StatusOr<std::string> FindDaemon(const std::string& named) {
  if (!named.empty()) return named;
  std::string own = OwnRuntimeDir();
  // Anyone can make a directory in /tmp, and so pose as another user's daemon.
  if (access(own.c_str(), F_OK) == 0 && !BelongsToAnotherUser(own) &&
      !IsAbsent(SocketPath(own, kCacheSocket)))
    return own;
  std::string system = SystemRuntimeDir();
  if (!IsAbsent(SocketPath(system, kCacheSocket))) return system;
  return NotRunning(own == system ? own : fmt::format("{} or {}", own, system));
}

bool BelongsToAnotherUser(const std::string& dir) {
  struct stat info {};
  return stat(dir.c_str(), &info) == 0 && geteuid() != 0 && info.st_uid != geteuid() &&
         info.st_uid != 0;
}

absl::Status WithAdvice(const absl::Status& failure, const std::string& path) {
  if (absl::IsUnavailable(failure) && IsAbsent(path)) return NotRunning(path);
  if (!absl::IsPermissionDenied(failure)) return failure;
  return Error(Code::kPermissionDenied, "permission denied for {}; {}", path,
               path.ends_with(kAdminSocket)
                   ? "run this with sudo, or as the daemon's user"
                   : "join the daemon's group (for the service: sudo usermod -aG kvtier $USER) "
                     "and log in again");
}

std::string SocketPath(std::string_view runtime_dir, std::string_view socket) {
  return fmt::format("{}/{}", runtime_dir, socket);
}

}  // namespace kvtier
