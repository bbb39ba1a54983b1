#include "base/runtime_dir.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>

namespace kvtier {

std::string DefaultRuntimeDir() {
  if (const char* dir = std::getenv("KVTIER_RUNTIME_DIR"); dir != nullptr && *dir != '\0')
    return dir;
  if (const char* dir = std::getenv("XDG_RUNTIME_DIR"); dir != nullptr && *dir != '\0') {
    return fmt::format("{}/kvtier", dir);
  }
  return geteuid() == 0 ? "/run/kvtier" : fmt::format("/tmp/kvtier-{}", geteuid());
}

std::string SocketPath(std::string_view runtime_dir, std::string_view socket) {
  return fmt::format("{}/{}", runtime_dir, socket);
}

}  // namespace kvtier
