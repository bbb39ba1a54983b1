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

// `type` is SOCK_STREAM or SOCK_SEQPACKET. Fails at once with kUnavailable if no daemon listens,
// and with kPermissionDenied if this user may not connect.
absl::StatusOr<UniqueFd> ConnectToDaemon(const std::string& path, int type);

// Replaces whatever is at `path`.
absl::StatusOr<UniqueFd> Listen(const std::string& path, int type);

struct Packet {
  std::string bytes;
  UniqueFd fd;
};

absl::Status SendPacket(int socket, std::string_view bytes, int fd = -1);

// Refuses a packet over 4 KiB or with more than one descriptor, and closes its descriptors.
absl::StatusOr<Packet> ReceivePacket(int socket, Time deadline);

}  // namespace kvtier
