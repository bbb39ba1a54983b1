#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "daemon/cache/ssd/health.h"
#include "daemon/cache/ssd/space.h"

namespace kvtier::daemon {

// Changes one store's size under traffic. To shrink the store, it evicts in the policy's order,
// takes that much free space out of use, and has holes punched there. Where the file system cannot
// punch holes, it moves segments down from the file's end, which is then cut off. The store starts
// no write meanwhile. A segment that is in use stays, and goes once it is released.
class StoreSizer {
 public:
  StoreSizer(CoreContext& context, StoreId store, StoreSpace& space, StoreHealth& health)
      : context_(context), store_(store), space_(space), health_(health) {}

  // Works towards `size`, and ends `id` with FlushFinished.
  void Start(TransferId id, const StoreSize& size, Reclaim reclaim);
  // `evict` frees one segment's space in this store, or returns false.
  void Pump(absl::FunctionRef<bool()> evict);
  // Whether Pump can go on without waiting for the disk.
  bool is_evicting() const { return step_ == Step::kEvicting && evicted_in_round_ > 0; }
  bool is_erasing() const { return erasing_; }
  void Done(const absl::Status& status);
  // Punches what is free already, which on a full disk may be what lets the commit through.
  void CommitFailed(const absl::Status& status);

 private:
  enum class Step { kIdle, kEvicting, kMoving, kPunching };

  void MoveOrPunch();
  void Punch();
  void Finish(const absl::Status& status);

  CoreContext& context_;
  const StoreId store_;
  StoreSpace& space_;
  StoreHealth& health_;
  Step step_ = Step::kIdle;
  std::vector<TransferId> next_;  // Requests that came while a resize was under way.
  std::vector<TransferId> waiting_;
  Reclaim reclaim_ = Reclaim::kExcess;
  bool erasing_ = false;
  uint64_t last_eviction_ = 0;  // The change, or move, whose commit it waits for.
  size_t evicted_in_round_ = 0;
  size_t next_to_move_ = 0;
  ExtentList borrowed_;
  absl::Status commit_error_;
  Time retry_ = Time::max();
};

}  // namespace kvtier::daemon
