#include "bench/simulate/simulation.h"

#include <xxhash.h>

#include <cstring>

#include "absl/container/flat_hash_map.h"
#include "base/errors.h"
#include "base/limits.h"
#include "base/size_text.h"
#include "daemon/cache/sizing_facts.h"
#include "storage/ssd/budget.h"

namespace kvtier::bench {
namespace {

using daemon::CacheConfig;
using daemon::TransferId;

// Requests take turns among them, since each worker's leases are limited.
constexpr uint64_t kWorkers = 256;
constexpr std::chrono::milliseconds kTick{50};
constexpr size_t kKeyBytes = 32;

absl::StatusOr<CacheConfig> ConfigFor(const SimulatedNode& node) {
  std::vector<daemon::StoreSize> stores;
  if (node.ssd > Bytes(0) && node.ideal_devices) {
    stores.push_back({.data = RoundDown(node.ssd, kPageSize), .index = GiB(1024)});
  } else if (node.ssd > Bytes(0)) {
    KVTIER_RETURN_IF_ERROR(CheckBudget(node.ssd, 1));
    const SsdBudget budget = SsdBudget::Divide(node.ssd);
    stores.push_back(daemon::StoreSize::For(budget.data, budget.records));
  }
  CacheConfig config = CacheConfig::For(RoundDown(node.ram, kPageSize), stores);
  config.max_entries = std::min(config.max_entries, kDefaultMaxSegments);
  config.policy = node.policy;
  config.ssd_timeout = Duration::max();
  config.given_policy_clock = node.settle || node.ideal_devices;
  if (node.ideal_devices) {
    config.policy.free_restores = true;
    // Nothing is gained by pacing transfers that take no time.
    config.read_window = config.write_window = config.copy_window = config.ram / 4;
  }
  return config;
}

// As KeysOf, without the cost of SHA-256.
KeyChain QuickKeysOf(const TraceRequest& request) {
  KeyChain keys{std::string(request.ids.size() * kKeyBytes, '\0'), kKeyBytes};
  uint64_t prefix = 0;
  for (size_t i = 0; i < request.ids.size(); ++i) {
    prefix = XXH3_64bits_withSeed(&request.ids[i], sizeof(uint64_t), prefix);
    std::memcpy(&keys.packed[i * kKeyBytes], &prefix, sizeof prefix);
  }
  return keys;
}

class Simulation {
 public:
  Simulation(const Workload& workload, const SimulatedNode& node, const CacheConfig& config)
      : workload_(workload),
        settles_(config.given_policy_clock),
        cache_(config),
        tiers_(cache_, node.ideal_devices ? std::nullopt : std::optional(node.speeds),
               [this](TransferId id, const daemon::Event& event) { Hear(id, event); }),
        sizes_{config.ram, config.stores.empty() ? Bytes() : config.stores.front().data},
        estimator_(node.policy.kind, /*forgets=*/false) {}

  absl::StatusOr<SimulationResult> Run() {
    for (uint32_t model = 0; model < workload_.models.size(); ++model) {
      for (uint64_t worker = 0; worker < kWorkers; ++worker)
        KVTIER_RETURN_IF_ERROR(cache_.OpenNamespace(daemon::WorkerId{worker},
                                                    {.digest = SpaceOf(model),
                                                     .model = fmt::format("model {}", model + 1),
                                                     .shape = {workload_.block}}));
    }
    for (size_t index = 0; index < (settles_ ? workload_.trace.size() : 1); ++index) {
      Schedule(index);
      tiers_.RunUntilIdle();
    }
    KVTIER_RETURN_IF_ERROR(status_);
    result_.ssd_written = tiers_.ssd_written();
    result_.span_seconds = Seconds(workload_.trace.back().time);
    result_.last_decisions = cache_.decisions().entries();
    result_.sizing = estimator_.Estimate(sizes_, {});
    return std::move(result_);
  }

 private:
  struct Running {
    const TraceRequest* request;
    KeyChain keys;
    Time arrived;
    daemon::WorkerId worker;
    daemon::Acquired acquired;
  };

  static Digest SpaceOf(uint32_t model) {
    return {static_cast<unsigned char>(model), static_cast<unsigned char>(model >> 8)};
  }

  SampledPrompt SampleOf(const Running& running) const {
    const uint32_t model = running.request->model;
    const Bytes segment = workload_.models[model].per_token * workload_.block.count();
    return SampledPrompt(model, running.keys, {workload_.block, RoundUp(segment, kPageSize)});
  }

  std::vector<daemon::SegmentRef> Segments(const Running& running, uint32_t from, size_t to) const {
    const Bytes size = workload_.models[running.request->model].per_token * workload_.block.count();
    std::vector<daemon::SegmentRef> segments;
    for (uint32_t position = from; position < to; ++position)
      segments.push_back({position, 0, size});
    return segments;
  }

  void Schedule(size_t index) {
    const Time time(workload_.trace[index].time);
    if (settles_) cache_.SetPolicyClock(time);
    tiers_.At(time, [this, index] {
      if (!settles_ && index + 1 < workload_.trace.size()) Schedule(index + 1);
      Arrive(workload_.trace[index]);
    });
  }

  void Arrive(const TraceRequest& request) {
    Running running{&request, QuickKeysOf(request), tiers_.now(),
                    daemon::WorkerId{last_id_ % kWorkers}};
    const TransferId id{++last_id_};
    const Tokens tail = TailOf(request, workload_.block);
    const auto acquired = cache_.Acquire({running.worker,
                                          {SpaceOf(request.model), running.keys},
                                          0,
                                          "",
                                          kMaxLeaseTime,
                                          daemon::LeaseId{last_id_},
                                          {},
                                          {},
                                          tail});
    if (!acquired.ok()) return status_.Update(acquired.status());
    running.acquired = *acquired;
    estimator_.Requested(SampleOf(running),
                         {.tail = tail,
                          .hit = acquired->hit,
                          .published = daemon::PublishTotalsOf(cache_.counters())},
                         sizes_, {});
    if (acquired->hit.length == 0) return Prefill(std::move(running), 0);
    status_.Update(cache_.StartLoad(
        {id, running.worker, acquired->lease, 0, Segments(running, 0, acquired->hit.length)}));
    loading_.emplace(id, std::move(running));
    Tick();
  }

  void Hear(TransferId id, const daemon::Event& event) {
    if (const auto* loaded = std::get_if<daemon::LoadFinished>(&event)) {
      Running running = std::move(loading_.extract(id).mapped());
      cache_.Release(running.worker, running.acquired.lease);
      Prefill(std::move(running), loaded->valid_length);
    } else if (std::holds_alternative<daemon::PublishStaged>(event)) {
      cache_.Confirm(id);
    } else if (std::holds_alternative<daemon::PublishFinished>(event)) {
      --publishing_;
    }
  }

  void Prefill(Running running, uint32_t restored) {
    const TraceRequest& request = *running.request;
    const Tokens have = workload_.block * restored;
    const double prefill = result_.Count(request, workload_.models[request.model], have,
                                         Seconds(tiers_.now() - running.arrived));
    result_.declined_hits += running.acquired.declined == Decline::kNone ? 0 : 1;
    result_.hits.Add(running.acquired.hit, restored, workload_.block);
    tiers_.At(tiers_.now() + (settles_ ? Duration() : FromSeconds(prefill)),
              [this, done = std::move(running), restored, have, prefill] {
                const KeySpan keys = done.keys;
                status_.Update(cache_.Report(
                    done.worker, SpaceOf(done.request->model),
                    {.output_tokens = done.request->output,
                     .prefill_time = FromSeconds(prefill),
                     .prefill_tokens = done.request->input - have,
                     .prefill_start = have,
                     .last_key = std::string(keys.size() == 0 ? "" : keys[keys.size() - 1])}));
                Publish(done, restored);
              });
  }

  void Publish(const Running& running, uint32_t from) {
    if (from == running.keys.size()) return;
    const absl::Status started =
        cache_.StartPublish({TransferId{++last_id_},
                             running.worker,
                             {SpaceOf(running.request->model), running.keys},
                             0,
                             Segments(running, from, running.keys.size()),
                             tiers_.now() + kMaxHoldTime});
    status_.Update(started);
    estimator_.Published(SampleOf(running));
    publishing_ += started.ok() ? 1 : 0;
    Tick();
  }

  // The core's patience and deadlines need a clock that moves while transfers wait.
  void Tick() {
    if (!status_.ok() || (loading_.empty() && publishing_ == 0) || std::exchange(ticking_, true))
      return;
    tiers_.At(tiers_.now() + kTick, [this] {
      ticking_ = false;
      Tick();
    });
  }

  const Workload& workload_;
  const bool settles_;
  daemon::Cache cache_;
  ModelledTiers tiers_;
  const TierSizes sizes_;
  SizeEstimator estimator_;

  absl::flat_hash_map<TransferId, Running> loading_;
  size_t publishing_ = 0;
  bool ticking_ = false;
  uint64_t last_id_ = 0;
  absl::Status status_;
  SimulationResult result_;
};

}  // namespace

double SimulationResult::Count(const TraceRequest& request, const ModelCosts& model, Tokens have,
                               double restore) {
  const PrefillCurve curve = PrefillOf(model);
  const double prefill = curve.SecondsFor(have, request.input - have);
  ++requests;
  input_tokens += request.input;
  cold_prefill_seconds += curve.SecondsFor({}, request.input);
  saved_prefill_seconds += curve.SecondsFor({}, have);
  restore_seconds += restore;
  ttfts.push_back(restore + prefill);
  if (have > Tokens(0)) hit_ttfts.push_back(restore + prefill);
  return prefill;
}

absl::StatusOr<SimulationResult> Simulate(const Workload& workload, const SimulatedNode& node) {
  for (const ModelCosts& model : workload.models) {
    const Bytes segment = model.per_token * workload.block.count();
    const Bytes largest = std::min(kMaxSegmentBytes, RoundDown(node.ram, kPageSize));
    if (segment > largest) {
      return Invalid("a block has {}, and with --ram {} the largest segment is {}",
                     FormatSize(segment), FormatSize(node.ram), FormatSize(largest));
    }
  }
  KVTIER_ASSIGN_OR_RETURN(const CacheConfig config, ConfigFor(node));
  return Simulation(workload, node, config).Run();
}

}  // namespace kvtier::bench
