// Makes a daemon bad from outside, as an LD_PRELOAD library. Before each message that the daemon
// sends, it does what $PLANT says: "slow" waits, and "wrong" spoils one byte of the RAM tier.
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <string>

namespace {

constexpr useconds_t kDelay = 25'000;
constexpr size_t kSpoiledOffset = 1000;

char* FindArena() {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("kvtier-arena") != std::string::npos)
      return reinterpret_cast<char*>(std::stoull(line, nullptr, 16));  // NOLINT(*-int-to-ptr)
  }
  std::abort();
}

}  // namespace

// The C library's parameter names are reserved.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" ssize_t sendmsg(int socket, const msghdr* message, int flags) {
  const char* plant = std::getenv("PLANT");
  if (plant != nullptr && std::string_view(plant) == "slow") usleep(kDelay);
  if (plant != nullptr && std::string_view(plant) == "wrong") FindArena()[kSpoiledOffset] = 'x';
  return syscall(SYS_sendmsg, socket, message, flags);
}
