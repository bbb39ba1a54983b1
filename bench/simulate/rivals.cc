#include "bench/simulate/rivals.h"

#include <list>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "policy/prefill_curve.h"

namespace kvtier::bench {
namespace {

using BlockId = uint32_t;

// Blocks in queues, oldest first. Those in the first three queues are stored. The others are
// "ghosts": only their ids are remembered.
class Rival {
 public:
  explicit Rival(Bytes capacity) : capacity_(capacity) {}
  virtual ~Rival() = default;

  // Returns the length of the hit.
  uint32_t Serve(const TraceRequest& request, Bytes block_size) {
    std::vector<BlockId> chain;
    for (const uint64_t id : request.ids) {
      const BlockId parent = chain.empty() ? kNoBlock : chain.back();
      const auto [entry, is_new] = ids_.try_emplace({request.model, parent, id}, blocks_.size());
      if (is_new) blocks_.push_back({.parent = parent, .size = block_size});
      chain.push_back(entry->second);
    }
    const auto hit = std::ranges::find_if_not(chain, [&](BlockId id) { return IsStored(id); });
    for (auto next = chain.rbegin(); next != chain.rend(); ++next) Access(*next);
    Shrink();
    return hit - chain.begin();
  }

  Bytes written;

 protected:
  enum Queue : uint8_t { kFirst, kSecond, kThird, kFirstGhosts, kSecondGhosts, kNowhere };

  struct Block {
    BlockId parent;
    Bytes size;
    Queue queue = kNowhere;
    std::list<BlockId>::iterator place;
    uint8_t uses = 0;
  };

  virtual void Access(BlockId id) = 0;
  virtual void Shrink() = 0;

  bool IsStored(BlockId id) const { return blocks_[id].queue < kFirstGhosts; }
  bool is_over() const { return bytes_[kFirst] + bytes_[kSecond] + bytes_[kThird] > capacity_; }
  BlockId OldestOf(Queue queue) const { return queues_[queue].front(); }

  void Move(BlockId id, Queue to) {
    Block& block = blocks_[id];
    if (block.queue != kNowhere) {
      queues_[block.queue].erase(block.place);
      bytes_[block.queue] -= block.size;
    }
    if (IsStored(id) && to >= kFirstGhosts) links_.erase({block.parent, id});
    if (!IsStored(id) && to < kFirstGhosts) links_.insert({block.parent, id});
    block.queue = to;
    if (to == kNowhere) return;
    block.place = queues_[to].insert(queues_[to].end(), id);
    bytes_[to] += block.size;
  }

  // A stored block that no other depends on: `id` itself, or one of its successors.
  BlockId LeafUnder(BlockId id) const {
    for (auto link = links_.lower_bound({id, 0}); link != links_.end() && link->first == id;
         link = links_.lower_bound({id, 0}))
      id = link->second;
    return id;
  }

  const Bytes capacity_;
  std::vector<Block> blocks_;
  std::array<Bytes, kNowhere> bytes_;

 private:
  static constexpr BlockId kNoBlock = UINT32_MAX;

  absl::flat_hash_map<std::tuple<uint32_t, BlockId, uint64_t>, BlockId> ids_;
  std::array<std::list<BlockId>, kNowhere> queues_;
  absl::btree_set<std::pair<BlockId, BlockId>> links_;  // To each stored block from its parent.
};

// Megiddo and Modha, FAST 2003. The first queue has blocks used once, and the second the others.
class Arc final : public Rival {
 public:
  using Rival::Rival;

 private:
  void Access(BlockId id) override {
    const Block& block = blocks_[id];
    const auto step = [&](Queue own, Queue other) {
      return static_cast<double>(block.size.count()) *
             std::max(1.0, static_cast<double>(bytes_[other].count()) /
                               static_cast<double>(bytes_[own].count()));
    };
    if (block.queue == kFirstGhosts) target_ += step(kFirstGhosts, kSecondGhosts);
    if (block.queue == kSecondGhosts) target_ -= step(kSecondGhosts, kFirstGhosts);
    target_ = std::clamp(target_, 0.0, static_cast<double>(capacity_.count()));
    if (!IsStored(id)) written += block.size;
    Move(id, block.queue == kNowhere ? kFirst : kSecond);
  }

  void Shrink() override {
    while (is_over()) {
      const bool from_first =
          static_cast<double>(bytes_[kFirst].count()) > target_ || bytes_[kSecond] == Bytes(0);
      const BlockId victim = LeafUnder(OldestOf(from_first ? kFirst : kSecond));
      Move(victim, blocks_[victim].queue == kFirst ? kFirstGhosts : kSecondGhosts);
    }
    while (bytes_[kFirst] + bytes_[kFirstGhosts] > capacity_)
      Move(OldestOf(kFirstGhosts), kNowhere);
    while (bytes_[kFirstGhosts] + bytes_[kSecondGhosts] > capacity_)
      Move(OldestOf(kSecondGhosts), kNowhere);
  }

  double target_ = 0;  // For the bytes in the first queue.
};

// Yang and others, SOSP 2023. The first queue is the small one, and the second the main one.
class S3Fifo final : public Rival {
 public:
  using Rival::Rival;

 private:
  void Access(BlockId id) override {
    Block& block = blocks_[id];
    block.uses = IsStored(id) ? std::min(block.uses + 1, 3) : 0;
    if (block.queue == kFirstGhosts) Promote(id);
    if (block.queue == kNowhere) Move(id, kFirst);
  }

  void Promote(BlockId id) {
    written += blocks_[id].size;
    blocks_[id].uses = 0;
    Move(id, kSecond);
  }

  void Shrink() override {
    while (is_over()) {
      const bool from_small = bytes_[kFirst] > capacity_ / 10 || bytes_[kSecond] == Bytes(0);
      const BlockId oldest = OldestOf(from_small ? kFirst : kSecond);
      if (blocks_[oldest].uses == 0) {
        const BlockId victim = LeafUnder(oldest);
        Move(victim, blocks_[victim].queue == kFirst ? kFirstGhosts : kNowhere);
      } else if (from_small) {
        Promote(oldest);
      } else {
        --blocks_[oldest].uses;
        Move(oldest, kSecond);
      }
    }
    while (bytes_[kFirstGhosts] > capacity_ / 10 * 9) Move(OldestOf(kFirstGhosts), kNowhere);
  }
};

// Einziger, Friedman and Manes, 2017. The queues are the window and the main part's probation and
// protected segments. The counts are exact, in place of a sketch, and the window has a tenth of the
// space, since the usual hundredth is often smaller than one prompt.
class WTinyLfu final : public Rival {
 public:
  using Rival::Rival;

 private:
  void Access(BlockId id) override {
    Block& block = blocks_[id];
    block.uses = std::min(block.uses + 1, 15);
    Move(id, block.queue == kNowhere || block.queue == kFirst ? kFirst : kThird);
    if ((accessed_ += block.size) < capacity_ * 10) return;
    accessed_ = accessed_ / 2;
    for (Block& each : blocks_) each.uses /= 2;
  }

  void Shrink() override {
    const Bytes window = capacity_ / 10;
    while (bytes_[kThird] > (capacity_ - window) / 5 * 4) Move(OldestOf(kThird), kSecond);
    while (bytes_[kFirst] > window) {
      const BlockId candidate = OldestOf(kFirst);
      if (bytes_[kSecond] + bytes_[kThird] + blocks_[candidate].size <= capacity_ - window) {
        written += blocks_[candidate].size;
        Move(candidate, kSecond);
        continue;
      }
      const BlockId victim = bytes_[kSecond] > Bytes(0) ? OldestOf(kSecond) : candidate;
      const bool wins = blocks_[candidate].uses > blocks_[victim].uses;
      Move(LeafUnder(wins ? victim : candidate), kNowhere);
    }
  }

  Bytes accessed_;
};

}  // namespace

std::vector<std::string> RivalNames() { return {"arc", "s3fifo", "wtinylfu"}; }

SimulationResult SimulateRival(std::string_view name, const Workload& workload,
                               const SimulatedNode& node) {
  const Bytes capacity = node.ram + node.ssd;
  std::unique_ptr<Rival> rival;
  if (name == "arc") {
    rival = std::make_unique<Arc>(capacity);
  } else if (name == "s3fifo") {
    rival = std::make_unique<S3Fifo>(capacity);
  } else {
    rival = std::make_unique<WTinyLfu>(capacity);
  }
  const bool has_ssd = node.ssd > Bytes(0);
  SimulationResult result;
  for (const TraceRequest& request : workload.trace) {
    const ModelCosts& model = workload.models[request.model];
    const Tokens have =
        workload.block * rival->Serve(request, model.per_token * workload.block.count());
    result.Count(request, model, have, 0);
    result.hits[has_ssd ? Tier::kSsd : Tier::kRam] += have;
  }
  result.ssd_written = has_ssd ? rival->written : Bytes(0);
  result.span_seconds = Seconds(workload.trace.back().time);
  return result;
}

}  // namespace kvtier::bench
