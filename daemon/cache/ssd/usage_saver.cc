#include "daemon/cache/ssd/usage_saver.h"

namespace kvtier::daemon {
namespace {

constexpr std::chrono::seconds kPeriod{30};
constexpr size_t kSegmentsInAStep = 32;

}  // namespace

void UsageSaver::Step() {
  if (!next_round_) next_round_ = context_.now + kPeriod;
  if (context_.now >= *next_round_) Begin();
  Save(kSegmentsInAStep);
}

void UsageSaver::SaveAll() {
  Save(SIZE_MAX);
  Begin();
  Save(SIZE_MAX);
}

void UsageSaver::Begin() {
  if (is_saving()) return;
  next_round_ = context_.now + kPeriod;
  round_ = inventory_.TakeUnsavedUses();
  const std::string learned = round_.empty() ? "" : inventory_.policy().Learned();
  for (Store& store : stores_) {
    if (!learned.empty() && store.health.takes_writes() &&
        store.space.size().index >= kLeastIndexForLearned)
      store.space.Update(SetLearned{learned});
  }
}

void UsageSaver::Save(size_t most) {
  for (; most > 0 && !round_.empty(); --most, round_.pop_back()) {
    Segment& segment = inventory_[round_.back()];
    Inventory::MarkUseSaved(segment);
    if (!segment.on_ssd()) continue;
    Store& store = stores_[segment.ssd().store];
    if (!store.health.takes_writes()) continue;
    store.space.Update(SetUsage{
        segment.ssd().row, {segment.last_use(), inventory_.policy().ReuseOf(FactsOf(segment))}});
  }
}

}  // namespace kvtier::daemon
