#pragma once

#include <atomic>

#include "base/errors.h"
#include "daemon/log.h"
#include "kvtier/units.h"

namespace kvtier::daemon {

// Logs one fault every few seconds at most. A failing device fails every transfer, and the metrics
// count them all.
//
// Thread-safe.
class FaultLog {
 public:
  // Does nothing if `status` is OK.
  void Note(std::string_view what, const absl::Status& status) {
    if (status.ok() || Clock::now() < next_.load()) return;
    next_ = Clock::now() + std::chrono::seconds(5);
    Log(Level::kWarning, "{}: {}", what, Message(status));
  }

 private:
  std::atomic<Time> next_{};
};

}  // namespace kvtier::daemon
