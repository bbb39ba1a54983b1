// Every access to the data files passes this interface, so that a test can fail or delay any call.
#pragma once

#include <sys/uio.h>

#include <memory>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "storage/extent.h"

namespace kvtier {

enum class IoOp : uint8_t { kRead, kWrite };

// The most calls that a backend is given at once. They fit a ring of 256 entries, whose memory
// counts against the user's lock limit before Linux 5.12.
inline constexpr size_t kIoDepth = 240;

struct IoCall {
  IoOp op;
  int fd;
  Bytes offset;
  absl::InlinedVector<iovec, 1> memory;
  // Gets the bytes transferred, or minus errno. Runs on a thread of the backend.
  absl::AnyInvocable<void(int64_t)> done;
  // An earlier try gave EAGAIN, so this one must be made in a way that can wait.
  bool must_block = false;
};

// Thread-safe. The destructor waits for the calls in flight.
class IoBackend {
 public:
  virtual ~IoBackend() = default;

  virtual void Start(IoCall call) = 0;
  // For a call's `done`: runs `task` on that thread, once the calls started so far are at the
  // device.
  virtual void AfterStarts(absl::AnyInvocable<void()> task) { task(); }
  // These block. Truncate also lengthens a file, without allocating.
  virtual absl::Status Truncate(int fd, Bytes size);
  virtual absl::Status Punch(int fd, Extent range);
  virtual absl::Status Allocate(int fd, Extent range);
  virtual absl::Status Sync(int fd);
  virtual bool CanPunch(int fd);
  // What O_DIRECT needs of offsets and addresses: zero if the file has no direct I/O, and no value
  // if the kernel does not say, as before Linux 6.1.
  virtual std::optional<Bytes> DirectAlignment(int fd);
};

// Fails where io_uring is refused, as in many containers.
absl::StatusOr<std::unique_ptr<IoBackend>> MakeUringBackend();

// preadv and pwritev on a pool of threads.
std::unique_ptr<IoBackend> MakePlainBackend();

}  // namespace kvtier
