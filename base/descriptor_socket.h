// Unix sockets whose packets can carry a file descriptor. All sockets are non-blocking.
#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/posix.h"

namespace kvtier {

// Fails if the path is too long for a socket.
absl::Status CheckSocketPath(const std::string& path);

// `type` is SOCK_STREAM or SOCK_SEQPACKET. An absent daemon gives kUnavailable and a forbidden one
// kPermissionDenied, at once.
absl::StatusOr<UniqueFd> ConnectToDaemon(const std::string& path, int type);

// Replaces whatever is at `path`.
absl::StatusOr<UniqueFd> Listen(const std::string& path, int type);

struct Packet {
  std::string bytes;
  UniqueFd fd;
};

absl::Status SendPacket(int socket, std::string_view bytes, int fd = -1);

// Refuses packets over 4 KiB and packets with more than one descriptor, closing all of those.
absl::StatusOr<Packet> ReceivePacket(int socket, Time deadline);

}  // namespace kvtier
