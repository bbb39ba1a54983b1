#include "daemon/cache/watches.h"

#include "base/errors.h"
#include "base/limits.h"
#include "daemon/cache/hit_rules.h"

namespace kvtier::daemon {
namespace {

// One step ends at whichever of these it reaches first.
constexpr size_t kIdsInAStep = 1024;
constexpr size_t kPositionsInAStep = 128;

WatchedPosition StateOf(const Namespace& space, std::string_view key, const Node* node,
                        const Reach& reach) {
  if (node == nullptr) return {std::string(key)};
  WatchedPosition state{std::string(key), "", true, true, true, true};
  const bool has_full_attention = space.RuleOf(space.first_needed_slot()) == HitRule::kEverySegment;
  for (size_t slot = 0; slot < space.slot_count(); ++slot) {
    const Segment* segment = node->at(slot);
    const bool served = reach.Serves(segment);
    state.has_every_group = state.has_every_group && served;
    if (has_full_attention && space.RuleOf(slot) != HitRule::kEverySegment) continue;
    if (!served) return {std::string(key)};
    state.in_ram = state.in_ram && segment->in_ram();
    state.on_ssd = state.on_ssd && reach.ServesFromSsd(*segment);
  }
  if (node->parent != nullptr) state.parent = node->parent->key();
  state.note = space.NoteOf(*node);
  return state;
}

}  // namespace

absl::StatusOr<WatchId> Watches::Begin(WorkerId worker, const Namespace& space) {
  const auto is_own = [&](const auto& entry) { return entry.second.worker == worker; };
  if (std::cmp_greater_equal(std::ranges::count_if(watches_, is_own), kMaxWatchesPerWorker))
    return Error(Code::kResourceExhausted, "this worker has {} watches, which is the limit",
                 kMaxWatchesPerWorker);
  const WatchId id{++last_id_};
  by_space_[space.record.digest].push_back(&(watches_[id] = {worker, space.record.digest}));
  return id;
}

void Watches::End(WatchId id) {
  Watch& watch = watches_.at(id);
  std::vector<Watch*>& of_space = by_space_.at(watch.space);
  std::erase(of_space, &watch);
  if (of_space.empty()) by_space_.erase(watch.space);
  watches_.erase(id);
}

void Watches::NoteChange(const Node& node) {
  if (by_space_.empty() || node.space->outdated) return;
  const auto found = by_space_.find(node.space->record.digest);
  if (found == by_space_.end()) return;
  for (Watch* watch : found->second) {
    if (watch->reset != Reset::kNone) continue;
    const auto [key, is_new] = watch->changed.emplace(node.key());
    if (is_new) watch->in_order.push_back(&*key);
    if (watch->changed.size() > context_.config.most_unread_changes)
      watch->reset = Reset::kOverflow;
  }
}

WatchStep Watches::Next(WatchId id, const Namespace& space, StoreSet serving) {
  Watch& watch = watches_.at(id);
  if (watch.reset == Reset::kNone &&
      (watch.generation != space.record.generation || watch.serving != serving))
    watch.reset = Reset::kMassChange;
  WatchStep step{watch.reset};
  if (step.reset != Reset::kNone)
    watch = {watch.worker, watch.space, space.record.generation, serving, Reset::kNone, 0};
  if (watch.next_to_list) {
    ListSome(watch, space, step);
    return step;
  }
  const Reach reach(space, serving, {});
  for (; !watch.in_order.empty() && step.positions.size() < kPositionsInAStep;
       watch.in_order.pop_front()) {
    const std::string& key = *watch.in_order.front();
    step.positions.push_back(StateOf(space, key, space.Find(key), reach));
    watch.changed.erase(watch.changed.find(key));
  }
  return step;
}

// A position that changes meanwhile may be missed here, but is then among the changes.
void Watches::ListSome(Watch& watch, const Namespace& space, WatchStep& step) {
  const Reach reach(space, watch.serving, {});
  size_t next = watch.next_to_list.value_or(0);
  for (const size_t end = std::min(next + kIdsInAStep, inventory_.id_count());
       next < end && step.positions.size() < kPositionsInAStep; ++next) {
    const Segment* segment = inventory_.Find(next);
    if (segment == nullptr || segment->node().space != &space ||
        segment->slot() != space.first_needed_slot())
      continue;
    WatchedPosition state = StateOf(space, segment->node().key(), &segment->node(), reach);
    if (state.stored) step.positions.push_back(std::move(state));
  }
  step.ends_snapshot = next >= inventory_.id_count();
  watch.next_to_list = step.ends_snapshot ? std::nullopt : std::optional(next);
}

}  // namespace kvtier::daemon
