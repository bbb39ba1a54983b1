// Orders work on a GPU against another process, without sharing any CUDA object with it. A flag is
// a 32-bit word in shared host memory that only counts up. A stream can write it or wait for it,
// and any process can read it.
#pragma once

#include <memory>

#include "gpu/handles.h"

namespace kvtier::gpu {

// Whether a word has counted up to `value`, allowing for wrap-around as cuStreamWaitValue32 does.
constexpr bool HasReached(uint32_t word, uint32_t value) {
  return static_cast<int32_t>(word - value) >= 0;
}

// Borrows one of this process's words, to count from step 0 to step `steps`. The word is lent again
// only after its last step, and counts on from there, so a waiting stream never sees it go back.
//
// Thread-safe.
class Flag {
 public:
  // The memfd that holds all of the words. It is set up by the first call that succeeds, and lives
  // as long as the process, because a stream may refer to it for that long.
  static absl::StatusOr<int> Memfd(const Device& device);
  static absl::StatusOr<std::unique_ptr<Flag>> Borrow(const Device& device, uint32_t steps);
  ~Flag();
  Flag(const Flag&) = delete;
  Flag& operator=(const Flag&) = delete;

  uint32_t word() const { return word_; }
  uint32_t last_value() const { return start_ + steps_; }

  // Makes `stream` raise the flag to its last step once the work queued so far is done.
  absl::Status RaiseAfter(cuda::Stream stream);
  // Raises the flag from the host, one thread at a time. A step beyond the last counts as the last.
  void Raise(uint32_t step);
  // Makes later work on `stream` wait until the flag has reached `step`.
  absl::Status HoldBack(cuda::Stream stream, uint32_t step) const;

 private:
  Flag(const Device& device, uint32_t word, uint32_t start, uint32_t steps)
      : device_(device), word_(word), start_(start), steps_(steps) {}

  const Device& device_;
  const uint32_t word_;
  const uint32_t start_;
  const uint32_t steps_;
  bool left_to_stream_ = false;
};

}  // namespace kvtier::gpu
