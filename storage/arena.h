#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "base/posix.h"

namespace kvtier {

// The RAM tier's memory: one memfd of fixed size. This object's mapping is the only writable one
// that can ever exist, so the descriptor is safe to hand to workers. A first touch is many times
// slower than a copy, so a background thread allocates the pages while the daemon already serves.
class Arena {
 public:
  static absl::StatusOr<std::unique_ptr<Arena>> Create(Bytes size);

  std::byte* at(Bytes offset) const { return mapping_.data() + offset.count(); }
  Bytes size() const { return mapping_.size(); }
  int fd() const { return fd_.get(); }
  Bytes touched() const { return Bytes(touched_.load()); }  // The background thread's progress.

 private:
  Arena(UniqueFd fd, Mapping mapping);
  void Touch(const std::stop_token& stop);

  UniqueFd fd_;
  Mapping mapping_;
  std::atomic<uint64_t> touched_ = 0;
  std::jthread toucher_;
};

}  // namespace kvtier
