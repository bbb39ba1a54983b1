#include "daemon/cache/ssd/health.h"

#include "base/errors.h"

namespace kvtier::daemon {
namespace {

constexpr int kMostFailures = 3;
constexpr std::chrono::seconds kShortestWait{1};
constexpr std::chrono::seconds kLongestWait{60};
// A longer gap means that the daemon itself was stopped, which is not the disk's fault.
constexpr std::chrono::seconds kLongestTick{1};
// Writes are tried again each second, so a lack of space that lasts keeps renewing this.
constexpr std::chrono::seconds kNoSpaceMemory{3};

std::string_view Name(StoreHealth::Op op) { return NameFrom(op, {"read", "write", "commit"}); }

}  // namespace

void StoreHealth::Begin(Op op) {
  Lane& lane = lanes_[op];
  if (lane.running++ == 0) lane.stalled = {};
  lane.begun_since_failure = true;
}

void StoreHealth::End(Op op, const absl::Status& status) {
  Lane& lane = lanes_[op];
  if (op == Op::kCommit) Begin(op);
  --lane.running;
  lane.stalled = {};
  if (status.ok()) {
    lane.failures = 0;
    if (op == Op::kWrite) no_space_ = absl::OkStatus();
    if (op == culprit_ && serves()) wait_ = {};
  } else if (absl::IsResourceExhausted(status)) {
    no_space_ = status;
    no_space_until_ = context_.now + kNoSpaceMemory;
  } else if (std::exchange(lane.begun_since_failure, false) && ++lane.failures >= kMostFailures) {
    TakeOut(op, Error(Code::kUnavailable, "{}s keep failing: {}", Name(op), Message(status)));
  }
}

void StoreHealth::Tick(Duration passed, bool awaits_commit, bool erasing) {
  bool busy = false;
  for (const Op op : {Op::kRead, Op::kWrite, Op::kCommit}) {
    Lane& lane = lanes_[op];
    const bool waits = op == Op::kCommit ? awaits_commit : lane.running > 0;
    lane.stalled = waits && (op == Op::kRead || !erasing)
                       ? lane.stalled + std::min<Duration>(passed, kLongestTick)
                       : Duration();
    busy = busy || waits;
    if (lane.stalled < context_.config.ssd_timeout || !serves()) continue;
    TakeOut(op, Error(Code::kUnavailable, "no {} has finished for {:g} s", Name(op),
                      Seconds(context_.config.ssd_timeout)));
  }
  if (context_.now >= no_space_until_) no_space_ = absl::OkStatus();
  if (serves() || busy || context_.now < next_probe_) return;
  next_probe_ = Time::max();
  probing_ = true;
  context_.Tell(store_, ProbeStore{});
}

void StoreHealth::TakeOut(Op op, absl::Status why) {
  if (!serves()) return;
  outage_ = std::move(why);
  culprit_ = op;
  ScheduleProbe();
}

void StoreHealth::ScheduleProbe() {
  wait_ = std::clamp<Duration>(wait_ * 2, kShortestWait, kLongestWait);
  next_probe_ = context_.now + wait_;
}

void StoreHealth::Detach(absl::Status why) {
  attached_ = false;
  outage_ = std::move(why);
  next_probe_ = Time::max();
}

void StoreHealth::Attach() {
  attached_ = true;
  ProbeDone(absl::OkStatus());
}

void StoreHealth::ProbeDone(const absl::Status& status) {
  probing_ = false;
  if (!attached_) return;
  outage_ = status;
  lanes_ = {};
  if (!status.ok()) ScheduleProbe();
}

SsdCondition StoreHealth::condition() const {
  if (!serves()) return SsdCondition::kOutOfService;
  return reason().ok() ? SsdCondition::kInService : SsdCondition::kReadOnly;
}

absl::Status StoreHealth::reason() const {
  if (!outage_.ok()) return outage_;
  return reserve_.ok() ? no_space_ : reserve_;
}

}  // namespace kvtier::daemon
