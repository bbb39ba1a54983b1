#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <variant>
#include <vector>

#include "base/mutex.h"
#include "daemon/telemetry/meter.h"
#include "daemon/transfer/worker.h"

namespace kvtier::daemon {

class Driver;

// A caller's handle on one load, view, publish or flush: the driver posts, and the caller's thread
// reads. Destroying it cancels what is still running and waits for the copies, so neither regions
// nor arena are touched on its behalf afterwards.
class Transfer {
 public:
  struct Options {
    std::shared_ptr<Worker> worker;  // Null for a flush.
    uint64_t name = 0;               // The worker's id for it.
    // One for each segment of the call. Without them, the caller gets the copy orders itself.
    std::vector<Placement> placements;
    bool wants_progress = false;
    uint32_t layers = 0;
    // Called, under the driver's lock, when a publish is abandoned while copy orders are open.
    std::function<void()> interrupt;
    Bytes size;  // Of all its segments.
  };

  struct OwnCopy {
    CopySegments order;
    Meter::Ticket ticket;
  };

  struct LayerProgress {
    uint32_t recorded = 0;
    uint32_t complete = 0;
  };

  using Message = std::variant<Event, OwnCopy, LayerProgress>;

  Transfer(Driver& driver, Options options) : driver_(driver), options_(std::move(options)) {}
  ~Transfer();
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;

  // Gives nullopt if nothing has come by the deadline. Every OwnCopy needs Driver::FinishOwnCopy.
  std::optional<Message> Next(Time deadline);

  TransferId id() const { return id_; }
  Timings timings() const;
  // Why one of its copies on a GPU failed, if one did.
  absl::Status device_error() const;

 private:
  friend class Driver;

  void Post(Message message);
  void NoteCopy(const absl::Status& status, const Timings& timings);

  Driver& driver_;
  const Options options_;
  TransferId id_{};     // Zero until it has started.
  bool ended_ = false;  // The caller has read the last event.
  std::atomic<bool> abandoned_ = false;
  std::atomic<bool> given_up_ = false;  // By the caller, which then needs no interrupting.
  mutable Mutex mutex_;
  Condition posted_;
  std::deque<Message> messages_ ABSL_GUARDED_BY(mutex_);
  Timings timings_ ABSL_GUARDED_BY(mutex_);
  absl::Status device_error_ ABSL_GUARDED_BY(mutex_);
};

bool IsLast(const Event& event);

}  // namespace kvtier::daemon
