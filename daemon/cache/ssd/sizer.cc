#include "daemon/cache/ssd/sizer.h"

#include "base/errors.h"

namespace kvtier::daemon {
namespace {

// A round of evictions ends with a commit, which frees all of its space in one call. Other calls
// get their turn between a round's steps.
constexpr size_t kEvictionsInARound = 256;
constexpr size_t kEvictionsInAStep = 16;
constexpr std::chrono::seconds kRetryTime{1};

}  // namespace

void StoreSizer::Start(TransferId id, const StoreSize& size, Reclaim reclaim) {
  space_.SetSize(size);
  next_.push_back(id);
  reclaim_ = std::max(reclaim_, reclaim);
}

void StoreSizer::Pump(absl::FunctionRef<bool()> evict) {
  if (step_ == Step::kIdle) {
    if (next_.empty() && context_.now < retry_) return;
    waiting_ = std::exchange(next_, {});
    last_eviction_ = space_.changes();
    next_to_move_ = evicted_in_round_ = 0;
    space_.BeginResize();
    step_ = Step::kEvicting;
  }
  if (step_ != Step::kEvicting) return;
  if (!health_.serves())
    return Finish(
        Error(Code::kUnavailable, "the SSD is out of service: {}", Message(health_.reason())));
  // A write that fails or is compressed leaves some of its place as it was, and frees that.
  if (reclaim_ == Reclaim::kErase && evicted_in_round_ == 0 && space_.has_running_writes()) return;
  if (is_evicting() || space_.committed() >= last_eviction_) {
    size_t evicted = 0;
    while (evicted < kEvictionsInAStep && space_.IsOverfull() && evict()) ++evicted;
    evicted_in_round_ += evicted;
    if (evicted_in_round_ == 0) return MoveOrPunch();
    last_eviction_ = space_.changes();
    if (evicted == kEvictionsInAStep && evicted_in_round_ < kEvictionsInARound) return;
    evicted_in_round_ = 0;
  }
  space_.HurryCommit();
}

void StoreSizer::MoveOrPunch() {
  space_.RetireExcess();
  std::vector<SsdMove> moves = space_.BeginMoves(next_to_move_);
  if (moves.empty()) return Punch();
  step_ = Step::kMoving;
  health_.Begin(StoreHealth::Op::kWrite);
  context_.Tell(store_, MoveExtents{std::move(moves)});
}

void StoreSizer::Punch() {
  step_ = Step::kPunching;
  health_.Begin(StoreHealth::Op::kWrite);
  ResizeStore order{.holes = space_.RetireExcess(), .solid_below = space_.solid_below()};
  order.reclaim = std::exchange(reclaim_, next_.empty() ? Reclaim::kExcess : reclaim_);
  erasing_ = order.reclaim == Reclaim::kErase;
  if (order.reclaim != Reclaim::kExcess) borrowed_ = space_.BorrowFreeSpace();
  order.holes.insert(order.holes.end(), borrowed_.begin(), borrowed_.end());
  context_.Tell(store_, std::move(order));
}

void StoreSizer::Done(const absl::Status& status) {
  // Only a hang or a lack of space counts against a disk, which may take writes and yet not resize.
  health_.End(StoreHealth::Op::kWrite,
              absl::IsResourceExhausted(status) ? status : absl::OkStatus());
  if (step_ == Step::kMoving) {
    space_.EndMoves(status.ok());
    last_eviction_ = space_.changes();
    step_ = Step::kEvicting;
    return;
  }
  erasing_ = false;
  space_.Return(std::exchange(borrowed_, {}));
  commit_error_.Update(status);
  Finish(std::exchange(commit_error_, absl::OkStatus()));
}

void StoreSizer::CommitFailed(const absl::Status& status) {
  if (step_ != Step::kEvicting || !health_.serves()) return;
  commit_error_ = status;
  Punch();
}

void StoreSizer::Finish(const absl::Status& status) {
  step_ = Step::kIdle;
  space_.EndResize();
  const bool unfinished = !status.ok() || space_.IsOverfull() || space_.excess() > Bytes(0);
  retry_ = unfinished ? context_.now + kRetryTime : Time::max();
  for (const TransferId id : std::exchange(waiting_, {}))
    context_.Notify(id, FlushFinished{status});
}

}  // namespace kvtier::daemon
