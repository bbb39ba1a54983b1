// Whatever comes over memory.sock, with however many descriptors, none of them stays open.
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "base/descriptor_socket.h"
#include "kvtier/v1/memory.pb.h"
#include "tests/fuzz/input.h"

namespace kvtier {
namespace {

constexpr size_t kMostDescriptors = 4;

// The lowest free numbers, which a leak would change.
std::array<int, kMostDescriptors> FreeDescriptors() {
  std::array<UniqueFd, kMostDescriptors> held;
  std::array<int, kMostDescriptors> numbers{};
  for (size_t i = 0; i < held.size(); ++i)
    numbers[i] = (held[i] = UniqueFd(dup(STDERR_FILENO))).get();
  return numbers;
}

void Send(int socket, std::string bytes, const std::vector<int>& fds) {
  iovec data{bytes.data(), bytes.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMostDescriptors * sizeof(int))> control{};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1};
  if (const size_t size = fds.size() * sizeof(int); size > 0) {
    const cmsghdr header{CMSG_LEN(size), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(control.data(), &header, sizeof header);
    std::memcpy(control.data() + CMSG_LEN(0), fds.data(), size);
    message.msg_control = control.data();
    message.msg_controllen = CMSG_SPACE(size);
  }
  KVTIER_INVARIANT(sendmsg(socket, &message, 0) >= 0);
}

void Check(FuzzInput input) {
  std::array<int, 2> ends{};
  KVTIER_INVARIANT(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) == 0);
  const UniqueFd sender(ends[0]);
  const UniqueFd receiver(ends[1]);
  const UniqueFd unsealed = *CreateMemfd("fuzz", Bytes(input.Byte()));
  std::vector<int> fds(input.Byte() % (kMostDescriptors + 1));
  for (int& fd : fds) fd = input.Byte() % 2 == 0 ? unsealed.get() : sender.get();
  std::string bytes(input.Byte() < 8 ? 4090 : 0, 'x');
  bytes += input.Text(SIZE_MAX);

  const auto free_before = FreeDescriptors();
  Send(sender.get(), bytes, fds);
  if (const absl::StatusOr<Packet> packet = ReceivePacket(receiver.get(), Time::max());
      packet.ok()) {
    KVTIER_INVARIANT(packet->bytes == bytes && fds.size() == (packet->fd.valid() ? 1 : 0));
    KVTIER_INVARIANT(!CheckShareable(packet->fd.get()).ok());
    v1::MemoryRequest().ParseFromString(packet->bytes);
  }
  KVTIER_INVARIANT(FreeDescriptors() == free_before);
}

}  // namespace
}  // namespace kvtier

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  kvtier::Check({data, size});
  return 0;
}
