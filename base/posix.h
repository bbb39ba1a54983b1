#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "kvtier/units.h"

namespace kvtier {

class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(other.Release()) {}
  UniqueFd& operator=(UniqueFd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~UniqueFd();

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }
  int Release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

inline constexpr Bytes kHugePageSize = MiB(2);

// A shared mapping of the start of a file, left out of core dumps because it holds prompts' KV.
class Mapping {
 public:
  enum class Access { kRead, kReadWrite };
  // With `populate`, page tables are filled now instead of on first use.
  static absl::StatusOr<Mapping> Create(int fd, Bytes size, Access access, bool populate = false);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  std::byte* data() const { return bytes_.data(); }
  Bytes size() const { return Bytes(bytes_.size()); }

 private:
  std::span<std::byte> bytes_;
};

// A memfd of `size` zero bytes that accepts seals.
absl::StatusOr<UniqueFd> CreateMemfd(const char* name, Bytes size);

// Fails unless `fd` is a memfd that another process can safely keep mapped and write to.
absl::Status CheckShareable(int fd);

absl::StatusOr<Bytes> FileSize(int fd);

// Whether poll() reports anything for reading `fd` by the deadline, a hang-up included.
bool WaitReadable(int fd, Time deadline);

// The CPU time and disk I/O of the calling thread so far. Page-cache hits are not counted.
struct ThreadUsage {
  static ThreadUsage Now();
  ThreadUsage operator-(const ThreadUsage& earlier) const {
    return {cpu - earlier.cpu, read - earlier.read, written - earlier.written};
  }

  Duration cpu{};
  Bytes read;
  Bytes written;
};

Duration ProcessCpuTime();

// Both use the kernel's random generator. An id is never zero.
std::string RandomBytes(size_t count);
uint64_t RandomId();

}  // namespace kvtier
