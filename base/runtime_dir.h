// Where a daemon puts its sockets, and how clients find them.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace kvtier {

inline constexpr std::string_view kCacheSocket = "cache.sock";
inline constexpr std::string_view kAdminSocket = "admin.sock";
inline constexpr std::string_view kMemorySocket = "memory.sock";

// Where this user's daemon serves unless told otherwise: $XDG_RUNTIME_DIR/kvtier, else the system
// daemon's directory for root and /tmp/kvtier-UID for anyone else.
std::string OwnRuntimeDir();

// A client's default: $KVTIER_RUNTIME_DIR, or else empty, which makes FindDaemon search.
std::string DefaultRuntimeDir();

// `named` unless it is empty; else the directory of this user's own daemon if that is running, else
// the system daemon's: /run/kvtier, or $KVTIER_SYSTEM_RUNTIME_DIR. Fails if neither is running.
absl::StatusOr<std::string> FindDaemon(const std::string& named);

// Whether the directory exists and its owner is neither this user nor root. Root trusts any.
bool BelongsToAnotherUser(const std::string& dir);

// The error for a socket or directory at which nobody listens. It tells the user what to do.
absl::Status NoDaemonAt(std::string_view where);

std::string SocketPath(std::string_view runtime_dir, std::string_view socket);

}  // namespace kvtier
