#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <utility>

#include "absl/container/btree_set.h"
#include "absl/container/node_hash_map.h"
#include "base/flow.h"

namespace kvtier {

// Serves the flow that has been served least, in bytes for each unit of its weight. Within a flow,
// items go by rank, lowest first, and then in order of arrival.
//
// A flow that pauses falls behind by kCredit at most. So busy flows share by weight, while a burst
// of that size from a quiet flow goes ahead of them all.
//
// Not thread-safe.
template <typename Item, size_t kRanks = 1>
class FairQueue {
 public:
  static constexpr Bytes kCredit = MiB(256);

  void Push(Item item, Charge charge, size_t rank = 0) {
    Enter(charge.flow).items[rank].push_back({std::move(item), CostOf(charge)});
  }
  // Puts an item that has been popped, and so paid for, ahead of its flow's others.
  void PutBack(Item item, Flow flow) { Enter(flow).items[0].push_front({std::move(item), 0}); }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }

  // The rest is about the item that goes next, so the queue must not be empty.
  uint16_t front_flow() const { return turns_.begin()->second; }
  size_t front_rank() const { return flows_.at(front_flow()).FirstRank(); }
  Item& front() { return flows_.at(front_flow()).items[front_rank()].front().item; }
  // Whether no flow has been served much more than the next item's.
  bool FrontIsBusiest() const {
    return turns_.begin()->first + 2 * flows_.at(front_flow()).quantum >= most_served_;
  }
  // Whether the next item would go before an item of `flow`, if that one had a higher rank.
  bool FrontGoesBefore(Flow flow) const {
    const auto found = flows_.find(flow.id);
    return found == flows_.end() || turns_.begin()->first <= found->second.turn();
  }

  Item Pop() {
    const auto [turn, id] = *turns_.begin();
    State& state = flows_.at(id);
    std::deque<Entry>& items = state.items[state.FirstRank()];
    Entry entry = std::move(items.front());
    items.pop_front();
    --size_;
    most_served_ = std::max(most_served_, state.served += entry.cost);
    if (--state.size == 0 || state.turn() != turn) {
      turns_.erase(turns_.begin());
      if (state.size > 0) turns_.emplace(state.turn(), id);
    }
    return std::move(entry.item);
  }

 private:
  // A flow keeps its turn for this many bytes, so that its small neighbours can merge.
  static constexpr uint64_t kQuantum = MiB(1).count();
  // What handling an item costs, however small the item is.
  static constexpr Bytes kOverhead = KiB(16);

  struct Entry {
    Item item;
    uint64_t cost;
  };

  struct State {
    size_t FirstRank() const {
      return std::ranges::find_if(items, [](const auto& rank) { return !rank.empty(); }) -
             items.begin();
    }

    uint64_t turn() const { return served - served % quantum; }

    std::array<std::deque<Entry>, kRanks> items;
    uint64_t quantum = 1;
    size_t size = 0;
    uint64_t served = 0;
  };

  static uint64_t CostOf(Charge charge) {
    return (charge.size + kOverhead).count() / charge.flow.weight;
  }

  State& Enter(Flow flow) {
    State& state = flows_[flow.id];
    ++size_;
    if (state.size++ > 0) return state;
    state.quantum = kQuantum / flow.weight;
    const uint64_t credit = kCredit.count() / flow.weight;
    state.served = std::max(state.served, most_served_ - std::min(most_served_, credit));
    turns_.emplace(state.turn(), flow.id);
    return state;
  }

  absl::node_hash_map<uint16_t, State> flows_;
  absl::btree_set<std::pair<uint64_t, uint16_t>> turns_;  // Of the flows that have items.
  uint64_t most_served_ = 0;
  size_t size_ = 0;
};

}  // namespace kvtier
