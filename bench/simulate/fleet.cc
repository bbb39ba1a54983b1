#include "bench/simulate/fleet.h"

#include <list>
#include <random>
#include <span>

#include "absl/container/flat_hash_map.h"

namespace kvtier::bench {
namespace {

// One run of blocks, in one copy of the trace.
struct Item {
  uint64_t key;
  uint32_t blocks;
  Bytes bytes;
};

class ItemCache {
 public:
  explicit ItemCache(Bytes capacity) : capacity_(capacity) {}

  bool Has(const Item& item) const { return places_.contains(item.key); }
  // The end of the unbroken series of stored items that begins at `from`.
  size_t Reach(std::span<const Item> prompt, size_t from) const {
    while (from < prompt.size() && Has(prompt[from])) ++from;
    return from;
  }

  // Stores or refreshes the items, so that the last leaves first. Returns how many blocks came or
  // went.
  uint64_t Use(std::span<const Item> items) {
    uint64_t changes = 0;
    for (auto item = items.rbegin(); item != items.rend(); ++item) {
      const auto [place, is_new] = places_.try_emplace(item->key);
      if (!is_new) {
        order_.splice(order_.end(), order_, place->second);
        continue;
      }
      place->second = order_.insert(order_.end(), *item);
      used_ += item->bytes;
      changes += item->blocks;
    }
    for (; used_ > capacity_; order_.pop_front()) {
      used_ -= order_.front().bytes;
      changes += order_.front().blocks;
      places_.erase(order_.front().key);
    }
    return changes;
  }

 private:
  Bytes capacity_;
  Bytes used_;
  std::list<Item> order_;  // The least recently used first.
  absl::flat_hash_map<uint64_t, std::list<Item>::iterator> places_;
};

class FleetSimulation {
 public:
  FleetSimulation(const Workload& workload, const PrefixRuns& runs, const Fleet& fleet)
      : workload_(workload),
        runs_(runs),
        fleet_(fleet),
        nodes_(fleet.nodes, {ItemCache(fleet.cache)}),
        store_(fleet.store),
        last_server_(runs.blocks.size() * fleet.copies, kNoServer) {}

  FleetResult Run() {
    std::map<int64_t, Bytes> by_minute;
    for (size_t index = 0; index < workload_.trace.size(); ++index) {
      const Bytes before = result_.fetched + result_.uploaded;
      for (uint32_t copy = 0; copy < fleet_.copies; ++copy) Serve(index, copy);
      Bytes& minute = by_minute[request_->time / std::chrono::minutes(1)];
      minute += result_.fetched + result_.uploaded - before;
      result_.busiest_minute = std::max(result_.busiest_minute, minute);
    }
    double total = 0;
    for (const Server& node : nodes_) total += node.busy;
    if (total > 0)
      result_.imbalance =
          std::ranges::max_element(nodes_, {}, &Server::busy)->busy * fleet_.nodes / total;
    result_.wait_seconds /= static_cast<double>(workload_.trace.size() * fleet_.copies);
    return result_;
  }

 private:
  static constexpr uint32_t kNoServer = UINT32_MAX;

  // Times are in seconds.
  struct Server {
    ItemCache cache;
    double free_at = 0;
    double busy = 0;
  };

  void Serve(size_t index, uint32_t copy) {
    request_ = &workload_.trace[index];
    const Bytes block = workload_.models[request_->model].per_token * workload_.block.count();
    prompt_.clear();
    for (const uint32_t run : runs_.paths[index]) {
      prompt_.push_back(
          {uint64_t{run} * fleet_.copies + copy, runs_.blocks[run], block * runs_.blocks[run]});
    }
    const uint32_t chosen = fleet_.routed ? Route() : AnyServer();
    for (const Item& item : prompt_) last_server_[item.key] = chosen;
    Server& node = nodes_[chosen];
    const size_t local = node.cache.Reach(prompt_, 0);
    const size_t reached = fleet_.store > Bytes(0) ? Exchange(local) : local;
    result_.changes += node.cache.Use(prompt_);
    result_.input += request_->input;
    result_.local_hits += TokensBefore(local);
    result_.store_hits += TokensBefore(reached) - TokensBefore(local);
    const double wait = WaitAt(node);
    const double prefill = PrefillAfter(reached);
    result_.wait_seconds += wait;
    node.busy += prefill;
    node.free_at = Seconds(request_->time) + wait + prefill;
  }

  // Fetches what continues the local hit, and uploads all else that the store lacks. Returns where
  // the fetch ended.
  size_t Exchange(size_t local) {
    const size_t reached = store_.Reach(prompt_, local);
    for (size_t i = local; i < reached; ++i) result_.fetched += prompt_[i].bytes;
    for (size_t i = reached; i < prompt_.size(); ++i)
      result_.uploaded += store_.Has(prompt_[i]) ? Bytes() : prompt_[i].bytes;
    store_.Use(std::span(prompt_).subspan(local));
    return reached;
  }

  // The node that would finish the prefill first, among two at random and those that last served a
  // part of the prompt.
  uint32_t Route() {
    std::vector<uint32_t> candidates;
    for (auto item = prompt_.rbegin(); item != prompt_.rend(); ++item) {
      const uint32_t server = last_server_[item->key];
      if (server != kNoServer && std::ranges::count(candidates, server) == 0)
        candidates.push_back(server);
    }
    candidates.insert(candidates.end(), {AnyServer(), AnyServer()});
    return std::ranges::min(candidates, {}, [&](uint32_t server) {
      return WaitAt(nodes_[server]) + PrefillAfter(nodes_[server].cache.Reach(prompt_, 0));
    });
  }

  uint32_t AnyServer() { return random_() % fleet_.nodes; }

  double WaitAt(const Server& node) const {
    return std::max(node.free_at - Seconds(request_->time), 0.0);
  }

  Tokens TokensBefore(size_t item) const {
    Tokens tokens;
    for (size_t i = 0; i < item; ++i) tokens += workload_.block * prompt_[i].blocks;
    return tokens;
  }

  double PrefillAfter(size_t items) const {
    const Tokens have = TokensBefore(items);
    return PrefillOf(workload_.models[request_->model]).SecondsFor(have, request_->input - have) /
           fleet_.gpus;
  }

  const Workload& workload_;
  const PrefixRuns& runs_;
  const Fleet fleet_;
  std::vector<Server> nodes_;
  ItemCache store_;
  std::vector<uint32_t> last_server_;  // By an item's key.
  std::mt19937_64 random_;
  const TraceRequest* request_ = nullptr;  // The one being served, and its items.
  std::vector<Item> prompt_;
  FleetResult result_;
};

}  // namespace

FleetResult SimulateFleet(const Workload& workload, const PrefixRuns& runs, const Fleet& fleet) {
  return FleetSimulation(workload, runs, fleet).Run();
}

}  // namespace kvtier::bench
