#pragma once

#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/mutex.h"
#include "daemon/cache/status.h"
#include "daemon/transfer/fault_log.h"
#include "storage/ssd/ssd_config.h"

namespace kvtier::daemon {

class Driver;

// Divides --ssd among the stores. Shares are equal in the long run, but a store is not cut down
// just to make them so: when a disk is added to a full tier, the other stores keep what they hold,
// and give up space at the rate at which new segments are written.
//
// Thread-safe.
class SsdShares {
 public:
  // Asked several times a second. The stores go on resizing after the caller has given up.
  using GiveUp = absl::FunctionRef<bool()>;

  SsdShares(Driver& driver, const SsdConfig& config);

  // Bracket each try to open a store. The shares depend on what all stores hold, so they are set
  // anew only once the stores that open together have all done so.
  void BeginOpening() { ++opening_; }
  void EndOpening(bool opened);
  // Sets the shares anew or evens them out, if either is due. Call it several times a second.
  void Tend(GiveUp give_up);
  // For the start: sets the shares from the stores that have opened so far, and applies them.
  void Settle(GiveUp give_up);

  // Checks and adopts new limits. An error means that nothing has changed.
  absl::Status SetLimits(std::optional<Bytes> total, std::optional<Bytes> min_free);
  // Brings the stores to their shares. With `give_back`, all of their free space goes back to the
  // file system too. A store that is out of service fails the call only if all are.
  absl::Status Apply(bool give_back, GiveUp give_up);

  Bytes total() const { return total_; }
  Bytes min_free() const { return min_free_; }

 private:
  void Divide() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool EvenOut() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Driver& driver_;
  FaultLog faults_;
  std::atomic<Bytes> total_;
  std::atomic<Bytes> min_free_;
  std::atomic<size_t> opening_ = 0;
  Mutex mutex_;  // Never held while waiting for a store.
  bool total_is_default_ ABSL_GUARDED_BY(mutex_);
  std::vector<Bytes> shares_ ABSL_GUARDED_BY(mutex_);
  std::optional<Time> stale_since_ ABSL_GUARDED_BY(mutex_);
  Bytes written_ ABSL_GUARDED_BY(mutex_);  // To the whole tier, when EvenOut last looked.
};

}  // namespace kvtier::daemon
