#include "base/runtime_dir.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include "base/descriptor_socket.h"
#include "base/errors.h"

namespace kvtier {
namespace {

std::string Variable(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? otherwise : value;
}

std::string SystemRuntimeDir() { return Variable("KVTIER_SYSTEM_RUNTIME_DIR", "/run/kvtier"); }

// A daemon that is busy, or closed to this user, is not absent.
bool IsAbsent(const std::string& path) {
  return !CheckSocketPath(path).ok() ||
         ConnectToDaemon(path, SOCK_STREAM).status() == NoDaemonAt(path);
}

}  // namespace

absl::Status NoDaemonAt(std::string_view where) {
  return Error(Code::kUnavailable,
               "no daemon is running at {}; start kvtierd, as a service with sudo systemctl start "
               "kvtier, or name its --runtime-dir",
               where);
}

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
  return NoDaemonAt(own == system ? own : fmt::format("{} or {}", own, system));
}

bool BelongsToAnotherUser(const std::string& dir) {
  struct stat info {};
  return stat(dir.c_str(), &info) == 0 && geteuid() != 0 && info.st_uid != geteuid() &&
         info.st_uid != 0;
}

std::string SocketPath(std::string_view runtime_dir, std::string_view socket) {
  return fmt::format("{}/{}", runtime_dir, socket);
}

}  // namespace kvtier
