#pragma once

#include <functional>
#include <vector>

#include "daemon/cache/ssd_health.h"
#include "daemon/cache/ssd_space.h"

namespace kvtier::daemon {

// Changes the SSD tier's size under traffic. To shrink, it evicts in the policy's order, takes that
// much free space out of use, and has holes punched there. Where the file system cannot do that, it
// moves segments down from the files' ends, which are then cut off. No write starts meanwhile. What
// is in use is spared, and goes once it is released.
class SsdSizer {
 public:
  // `evict` frees one segment's space, or returns false.
  SsdSizer(CoreContext& context, SsdSpace& space, SsdHealth& health, std::function<bool()> evict)
      : context_(context), space_(space), health_(health), evict_(std::move(evict)) {}

  // Works towards the configured sizes, and ends `id` with FlushFinished. With `give_back`, all
  // other free space is punched too, though it stays usable.
  void Start(TransferId id, bool give_back);
  void Pump();
  void Done(const absl::Status& status);
  // It punches what is free already, which on a full disk may be what lets the commit through.
  void CommitFailed(const absl::Status& status);

 private:
  enum class Step { kIdle, kEvicting, kMoving, kPunching };

  void MoveOrPunch();
  void Punch();
  void Finish(const absl::Status& status);

  CoreContext& context_;
  SsdSpace& space_;
  SsdHealth& health_;
  const std::function<bool()> evict_;
  Step step_ = Step::kIdle;
  std::vector<TransferId> next_;  // They came while a run was under way.
  std::vector<TransferId> waiting_;
  bool give_back_ = false;
  uint64_t last_eviction_ = 0;  // The change, or move, whose commit it waits for.
  size_t next_to_move_ = 0;
  ExtentList borrowed_;
  absl::Status commit_error_;
  Time retry_ = Time::max();
};

}  // namespace kvtier::daemon
