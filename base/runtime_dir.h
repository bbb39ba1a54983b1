#pragma once

#include <string>
#include <string_view>

namespace kvtier {

inline constexpr std::string_view kCacheSocket = "cache.sock";
inline constexpr std::string_view kAdminSocket = "admin.sock";
inline constexpr std::string_view kMemorySocket = "memory.sock";

// $KVTIER_RUNTIME_DIR, else $XDG_RUNTIME_DIR/kvtier, else /run/kvtier for root and
// /tmp/kvtier-UID for anyone else.
std::string DefaultRuntimeDir();

std::string SocketPath(std::string_view runtime_dir, std::string_view socket);

}  // namespace kvtier
