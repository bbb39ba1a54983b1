#pragma once

#include "daemon/cache/orders.h"

namespace kvtier::daemon {

// Decides whether one store is used.
//  - The store is read-only while its file system is short of space.
//  - It goes out of service once one kind of operation has failed three times running, or has
//    stopped finishing. It comes back when a probe succeeds. The wait before a probe doubles while
//    the fault keeps returning.
//  - It is also out of service, and not probed, while it is detached; see StoreAttachment.
class StoreHealth {
 public:
  enum class Op : uint8_t { kRead, kWrite, kCommit };

  StoreHealth(CoreContext& context, StoreId store) : context_(context), store_(store) {}

  // Commits have no Begin: the core does not know how the changes are grouped.
  void Begin(Op op);
  void End(Op op, const absl::Status& status);
  // An erasure may take minutes on a healthy disk, and holds up commits. Only reads can time out
  // then.
  void Tick(Duration passed, bool awaits_commit, bool erasing);
  void ProbeDone(const absl::Status& status);
  // Not OK while the file system has no more free than the operator's reserve.
  void SetReserve(absl::Status status) { reserve_ = std::move(status); }

  void Detach(absl::Status why);
  void Attach();
  bool attached() const { return attached_; }
  // Whether no read, write, resize or probe is unanswered.
  bool idle() const {
    return !probing_ && lanes_[Op::kRead].running + lanes_[Op::kWrite].running == 0;
  }

  bool serves() const { return outage_.ok(); }
  bool takes_writes() const { return serves() && reserve_.ok(); }
  // Reads that keep their RAM but cannot be waited for.
  size_t stuck_reads() const { return serves() ? 0 : lanes_[Op::kRead].running; }

  SsdCondition condition() const;
  // OK while it is in service.
  absl::Status reason() const;

 private:
  // The operations of one kind.
  struct Lane {
    size_t running = 0;
    Duration stalled{};
    // Operations that were running together fail together, and count once.
    int failures = 0;
    bool begun_since_failure = false;
  };

  void TakeOut(Op op, absl::Status why);
  void ScheduleProbe();

  CoreContext& context_;
  const StoreId store_;
  EnumArray<Op, 3, Lane> lanes_;
  absl::Status reserve_;
  absl::Status no_space_;  // From the latest write or commit.
  Time no_space_until_;
  absl::Status outage_;
  bool attached_ = true;
  bool probing_ = false;
  Op culprit_ = Op::kRead;
  Duration wait_{};
  Time next_probe_;
};

}  // namespace kvtier::daemon
