#include "base/descriptor_socket.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <vector>

#include "base/errors.h"
#include "base/runtime_dir.h"

namespace kvtier {
namespace {

constexpr size_t kMaxPacketBytes = 4096;

absl::StatusOr<sockaddr_un> AddressOf(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() >= sizeof address.sun_path) {
    return Invalid(
        "the socket path {} has {} bytes and Linux allows {}; choose a shorter --runtime-dir", path,
        path.size(), sizeof address.sun_path - 1);
  }
  path.copy(address.sun_path, path.size());
  return address;
}

struct ControlSpace {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

}  // namespace

absl::Status CheckSocketPath(const std::string& path) { return AddressOf(path).status(); }

absl::StatusOr<UniqueFd> ConnectToDaemon(const std::string& path, int type) {
  KVTIER_ASSIGN_OR_RETURN(const sockaddr_un address, AddressOf(path));
  UniqueFd fd(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (fd.valid() &&
      connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0) {
    return fd;
  }
  if (errno == ENOENT || errno == ECONNREFUSED) return NoDaemonAt(path);
  if (errno == EACCES || errno == EPERM) {
    return Error(Code::kPermissionDenied, "permission denied for {}; {}", path,
                 path.ends_with(kAdminSocket)
                     ? "run this with sudo, or as the daemon's user"
                     : "join the daemon's group (for the service: sudo usermod -aG kvtier $USER) "
                       "and log in again");
  }
  return SystemError(errno, "cannot connect to {}", path);
}

absl::StatusOr<UniqueFd> Listen(const std::string& path, int type) {
  KVTIER_ASSIGN_OR_RETURN(const sockaddr_un address, AddressOf(path));
  unlink(path.c_str());
  UniqueFd fd(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd.valid() ||
      bind(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(fd.get(), SOMAXCONN) != 0) {
    return SystemError(errno, "cannot listen on {}", path);
  }
  return fd;
}

absl::Status SendPacket(int socket, std::string_view bytes, int fd) {
  iovec data{const_cast<char*>(bytes.data()), bytes.size()};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1};
  ControlSpace control;
  if (fd >= 0) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = control.bytes.size();
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(sizeof fd);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), &fd, sizeof fd);
  }
  if (sendmsg(socket, &message, MSG_NOSIGNAL) < 0)
    return SystemError(errno, "cannot send on memory.sock");
  return absl::OkStatus();
}

absl::StatusOr<Packet> ReceivePacket(int socket, Time deadline) {
  if (!WaitReadable(socket, deadline))
    return Error(Code::kDeadlineExceeded, "no answer on memory.sock in time");
  Packet packet{.bytes = std::string(kMaxPacketBytes, '\0')};
  iovec data{packet.bytes.data(), packet.bytes.size()};
  ControlSpace control;
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.bytes.data(),
                 .msg_controllen = control.bytes.size()};
  const ssize_t size = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
  if (size < 0) return SystemError(errno, "cannot receive on memory.sock");

  // Padding leaves room for a second descriptor, which the kernel then installs.
  std::vector<UniqueFd> fds;
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message);
      header != nullptr && header->cmsg_type == SCM_RIGHTS) {
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(header) + at, sizeof fd);
      fds.emplace_back(fd);
    }
  }
  if (size == 0) return Error(Code::kUnavailable, "memory.sock was closed without a message");
  if ((message.msg_flags & (MSG_TRUNC | MSG_CTRUNC)) != 0 || fds.size() > 1) {
    return Invalid("a packet may hold {} bytes and one descriptor", kMaxPacketBytes);
  }
  packet.bytes.resize(size);
  if (!fds.empty()) packet.fd = std::move(fds.front());
  return packet;
}

}  // namespace kvtier
