// An engine for sizes that a CPU cannot prefill. The KV has a real model's shape and moves through
// the real client; the time of a prefill is modelled; a decode step really reads memory.
#include <fmt/format.h>
#include <xxhash.h>
#ifdef __x86_64__
#include <xxh_x86dispatch.h>  // With the widest vectors, a decode step waits only for memory.
#endif

#include <algorithm>
#include <cstring>
#include <set>

#include "base/errors.h"
#include "base/posix.h"
#include "bench/gate/engine.h"
#include "bench/gate/geometry.h"
#include "bench/gate/modelled_device.h"
#include "bench/harness/process.h"
#include "kvtier/client.h"

namespace kvtier::bench::gate {
namespace {

constexpr std::chrono::minutes kTimeout{1};
// Each decode step reads the next slice of the weights, which are too large for a CPU's caches.
constexpr Bytes kWeights = MiB(256);
constexpr Bytes kWeightsPerStep = MiB(2);
// Attention makes a token this far into a prompt cost twice as much as the first.
constexpr double kDoublingTokens = 32768;

using Span = std::span<std::byte>;

// Calls `visit` with each word of a run and the value that belongs there. The values do not
// compress, so that modelled KV cannot flatter a codec.
void ForEachWord(Span run, uint64_t seed, const auto& visit) {
  for (size_t at = 0; at < run.size(); at += sizeof(seed)) {
    seed += 0x9e3779b97f4a7c15;
    const uint64_t mixed = (seed ^ (seed >> 32)) * 0xd6e8feb86659fd93;
    visit(run.data() + at, mixed ^ (mixed >> 32));
  }
}

// Changes the last byte and one in every KiB, which takes far less time than erasing it.
void Spoil(Span run) {
  for (size_t at = 0; at + 1 < run.size(); at += KiB(1).count()) run[at] = ~run[at];
  run.back() = ~run.back();
}

// The most blocks of a group that one request needs.
uint32_t BlocksPerRequest(const LayerGroup& group, const Cell& cell, const Workload& workload) {
  size_t most = 0;
  for (const Prompt& prompt : workload)
    most = std::max(most, group.KeptPositions(prompt, cell.segment).size());
  return most;
}

// One group's paged cache: a plane for each tensor, and a block for each segment.
struct Pages {
  LayerGroup group;
  uint32_t blocks_per_request = 0;
  Layout layout;
  SharedMemory memory;
  Region region;
};

// A request while it runs, in the blocks of one of the engine's slots.
struct Request {
  const Prompt& prompt;
  const KeyChain& keys;
  std::vector<Placement> placements;  // Of all that it keeps, by position and then by group.
  uint32_t restored = 0;
  uint64_t digest = 0;
  RequestSample sample;
  RequestReport report;

  uint32_t length() const { return keys.size(); }
  void Note(const absl::Status& status) {
    if (!status.ok() && sample.fault.empty()) sample.fault = status.ToString();
  }
};

class ModelledEngine : public Engine {
 public:
  ModelledEngine(const Cell& cell, const Workload& workload, const CpuSplit& cpus)
      : cell_(cell),
        workload_(workload),
        geometry_(*FindGeometry(cell.model)),
        weights_(kWeights.count(), std::byte{1}),
        device_(cpus) {
    for (const Prompt& prompt : workload) keys_.push_back(KeysOf(prompt, cell.segment));
    facts_.description = fmt::format("Modelled {} ({}), {:g} µs of prefill a token",
                                     geometry_.model, geometry_.family, cell.prefill_us);
    facts_.distinct_kv = SizesOfModelled(cell, workload).distinct_kv;
    facts_.first_request_kv = SizesOfModelled(cell, {workload.front()}).distinct_kv;
  }

  absl::Status Allocate() {
    for (const LayerGroup& group : geometry_.groups) {
      Pages& pages = pages_.emplace_back(Pages{group, BlocksPerRequest(group, cell_, workload_)});
      const Bytes run = group.RunSize(cell_.segment);
      pages.layout.block_count = pages.blocks_per_request * cell_.concurrency;
      const Bytes plane = run * pages.layout.block_count;
      for (uint32_t tensor = 0; tensor < group.tensors; ++tensor)
        pages.layout.planes.push_back({.offset = plane * tensor, .block_stride = run, .run = run});
      KVTIER_ASSIGN_OR_RETURN(pages.memory, SharedMemory::Create(plane * group.tensors));
    }
    return absl::OkStatus();
  }

  absl::Status Attach(const std::string& runtime_dir) override {
    for (Pages& pages : pages_) pages.region.reset();
    space_.reset();
    client_.reset();
    if (runtime_dir.empty()) return absl::OkStatus();
    client_.emplace(ClientOptions{.runtime_dir = runtime_dir});
    KVTIER_RETURN_IF_ERROR(client_->CheckDaemon(kTimeout));
    NamespaceSpec spec{.model = cell_.model,
                       .engine = "kvtier-bench gate",
                       .hash_scheme = std::string(kTokenHashScheme),
                       .shape = {.tokens_per_segment = cell_.segment, .groups = {}}};
    for (Pages& pages : pages_) {
      spec.shape.groups.push_back(pages.group.ToGroup(cell_.segment));
      KVTIER_ASSIGN_OR_RETURN(pages.region,
                              client_->Register({pages.memory.buffer()}, pages.layout));
    }
    KVTIER_ASSIGN_OR_RETURN(space_, client_->Open(spec));
    return absl::OkStatus();
  }

  absl::StatusOr<Batch> Serve(uint64_t first, uint64_t end) override {
    Batch batch{.first = first, .requests = std::vector<RequestSample>(end - first)};
    std::vector<std::vector<Duration>> events(end - first);
    std::atomic<uint64_t> next = first;
    const auto host_cpu = [this] { return ProcessCpuTime() - device_.CpuTime(); };
    const Duration cpu = host_cpu();
    const Duration busy = device_.BusyTime();
    const Time start = Clock::now();
    std::vector<std::jthread> slots;
    for (uint32_t slot = 0; slot < std::min(cell_.concurrency, end - first); ++slot) {
      slots.emplace_back([&, slot] {
        for (uint64_t index = next++; index < end && CheckInterrupt().ok(); index = next++) {
          Request request{workload_[index], keys_[index], Place(workload_[index], slot)};
          Run(request);
          batch.requests[index - first] = std::move(request.sample);
          events[index - first] = std::move(request.report.decode_events);
        }
      });
    }
    slots.clear();
    KVTIER_RETURN_IF_ERROR(CheckInterrupt());
    batch.wall_us = Microseconds(Clock::now() - start);
    batch.cpu_us = Microseconds(std::max(host_cpu() - cpu, Duration()));
    batch.device_busy_us = static_cast<int64_t>(Microseconds(device_.BusyTime() - busy));
    for (const std::vector<Duration>& steps : events)
      std::ranges::transform(steps, std::back_inserter(batch.decode_us), Microseconds);
    return batch;
  }

  const EngineFacts& facts() const override { return facts_; }

 private:
  std::vector<Placement> Place(const Prompt& prompt, uint32_t slot) const {
    std::vector<Placement> placements;
    for (uint32_t group = 0; group < pages_.size(); ++group) {
      uint32_t block = slot * pages_[group].blocks_per_request;
      for (const uint32_t position : pages_[group].group.KeptPositions(prompt, cell_.segment))
        placements.push_back({position, group, pages_[group].region, {.blocks = {block++}}});
    }
    std::ranges::stable_sort(placements, {}, &Placement::position);
    return placements;
  }

  // Those that stand for the prompt's first `length` positions.
  std::vector<Placement> NeededFor(const Request& request, uint32_t length) const {
    std::vector<Placement> needed;
    for (const Placement& placement : request.placements) {
      if (placement.position < length &&
          placement.position >= pages_[placement.group].group.FirstNeeded(length, cell_.segment)) {
        needed.push_back(placement);
      }
    }
    return needed;
  }

  // Calls `visit` with each run of the segment, and the seed of what belongs there.
  void ForEachRun(const Request& request, const Placement& placement, const auto& visit) const {
    const Pages& pages = pages_[placement.group];
    const std::string_view key = KeySpan(request.keys)[placement.position];
    uint64_t part = uint64_t{placement.group} << 32;
    for (const Plane& plane : pages.layout.planes) {
      const Bytes offset = plane.offset + plane.block_stride * placement.footprint.blocks.front();
      visit(pages.memory.bytes().subspan(offset.count(), plane.run.count()),
            XXH3_64bits_withSeed(key.data(), key.size(), ++part));
    }
  }

  void Run(Request& request) {
    const Time arrival = Clock::now();
    if (client_) Restore(request);
    const Time first_token = Prefill(request);
    std::vector<Placement> computed = request.placements;
    std::erase_if(computed,
                  [&](const Placement& each) { return each.position < request.restored; });
    std::optional<PendingPublish> publish;
    if (client_ && !computed.empty())
      publish = client_->Publish(space_, request.keys, std::move(computed), {.timeout = kTimeout});
    const Time last_token = Decode(request);
    if (publish) request.Note(publish->Wait().status);

    const Duration tpot = (last_token - first_token) / (cell_.output.count() - 1);
    request.report.ttft = first_token - arrival;
    request.report.tpot = tpot;
    request.report.output_tokens = cell_.output;
    if (request.length() > 0) request.report.last_key = KeySpan(request.keys)[request.length() - 1];
    if (client_) request.Note(client_->Report(space_, request.report, kTimeout));
    request.sample.ttft_us = Microseconds(first_token - arrival);
    request.sample.tpot_us = Microseconds(tpot);
    request.sample.output = fmt::format("{:016x}", request.digest);
    // Or what is left in the blocks could pass for a later load that left them out.
    for (const Placement& placement : request.placements)
      ForEachRun(request, placement, [](Span run, uint64_t) { Spoil(run); });
  }

  void Restore(Request& request) {
    Lease lease =
        client_->Acquire(space_, request.keys, {.lease_time = 2 * kTimeout, .timeout = kTimeout});
    request.Note(lease.status());
    if (!lease.is_hit()) return;
    for (const Tier tier : kTiers)
      request.sample.hit_tokens[Index(tier)] =
          cell_.segment.count() * lease.hit().PositionsIn(tier);
    const PendingLoad load =
        client_->Load(lease, NeededFor(request, lease.length()), {.timeout = kTimeout});
    const LoadResult result = load.Wait();
    request.Note(result.status);
    if (!load.BlocksAreFree(kTimeout))
      request.Note(absl::UnavailableError("the load does not end"));
    request.restored = result.valid_length;
    request.sample.restored_tokens = cell_.segment.count() * request.restored;
  }

  // A prefill starts from the restored window or state, which decoding may never see. So the
  // output takes in how far that is from what a run without a cache has there.
  void ReadRestoredState(Request& request) const {
    uint64_t difference = 0;
    for (const Placement& placement : NeededFor(request, request.restored)) {
      if (pages_[placement.group].group.rule == HitRule::kEverySegment) continue;
      ForEachRun(request, placement, [&](Span run, uint64_t seed) {
        ForEachWord(run, seed, [&](const std::byte* word, uint64_t expected) {
          uint64_t found = 0;
          std::memcpy(&found, word, sizeof(found));
          difference |= found ^ expected;
        });
      });
    }
    request.digest ^= difference;
  }

  // Returns the time of the first token. The last chunk is what follows the whole segments, and
  // has at least the token that gives the logits.
  Time Prefill(Request& request) {
    const Tokens prompt = LengthOf(request.prompt);
    request.sample.prompt_tokens = prompt.count();
    request.digest = request.prompt.back().seed;
    request.report.prefill_start = cell_.segment * request.restored;
    uint32_t position = request.restored;
    auto placement =
        std::ranges::lower_bound(request.placements, position, {}, &Placement::position);
    Duration modelled{};
    Time end;
    device_.Prefill([&] {
      const Time start = Clock::now();
      if (position == request.restored) ReadRestoredState(request);
      for (; placement != request.placements.end() && placement->position == position;
           ++placement) {
        ForEachRun(request, *placement, [](Span run, uint64_t seed) {
          ForEachWord(run, seed, [](std::byte* word, uint64_t value) {
            std::memcpy(word, &value, sizeof(value));
          });
        });
      }
      const Tokens done = cell_.segment * position;
      const Tokens chunk = std::clamp(prompt - done, Tokens(1), cell_.segment);
      const Duration cost =
          FromSeconds(cell_.prefill_us / 1e6 * static_cast<double>(chunk.count()) *
                      (1 + static_cast<double>(done.count()) / kDoublingTokens));
      device_.StayBusyUntil(start + cost);
      end = Clock::now();
      modelled += cost;
      request.report.prefill_tokens += chunk;
      request.sample.prefill_us += Microseconds(end - start);
      return position++ < request.length();
    });
    request.report.prefill_time = modelled;
    return end;
  }

  // Returns the time of the last token. A CPU's memory is far slower than a GPU's, so the steps
  // read the request's KV once between them, not once each.
  Time Decode(Request& request) {
    std::vector<Span> unread;
    uint64_t total = 0;
    for (const Placement& placement : NeededFor(request, request.length())) {
      ForEachRun(request, placement, [&](Span run, uint64_t) {
        unread.push_back(run);
        total += run.size();
      });
    }
    const uint64_t steps = cell_.output.count() - 1;
    std::vector<Duration>& events = request.report.decode_events;
    events.reserve(steps);
    const auto read = [&](Span bytes) {
      request.digest = XXH3_64bits_withSeed(bytes.data(), bytes.size(), request.digest);
    };
    Time end;
    device_.Decode([&] {
      const Time start = Clock::now();
      next_weights_ = (next_weights_ + kWeightsPerStep) % kWeights;
      read(Span(weights_).subspan(next_weights_.count(), kWeightsPerStep.count()));
      for (uint64_t share = total / steps + 1; share > 0 && !unread.empty();) {
        const size_t size = std::min<uint64_t>(share, unread.back().size());
        read(unread.back().first(size));
        share -= size;
        unread.back() = unread.back().subspan(size);
        if (unread.back().empty()) unread.pop_back();
      }
      end = Clock::now();
      events.push_back(end - start);
      return events.size() < steps;
    });
    return end;
  }

  const Cell cell_;
  const Workload workload_;
  const Geometry& geometry_;
  std::vector<KeyChain> keys_;
  EngineFacts facts_;
  std::vector<std::byte> weights_;  // All alike, so that the order of steps changes no output.
  Bytes next_weights_;              // Only the device uses it.
  std::optional<Client> client_;
  Namespace space_;
  std::vector<Pages> pages_;
  ModelledDevice device_;
};

}  // namespace

ModelledSizes SizesOfModelled(const Cell& cell, const Workload& workload) {
  const std::vector<LayerGroup>& groups = FindGeometry(cell.model)->groups;
  std::vector<std::set<std::string>> distinct(groups.size());
  for (const Prompt& prompt : workload) {
    const KeyChain keys = KeysOf(prompt, cell.segment);
    for (size_t group = 0; group < groups.size(); ++group) {
      for (const uint32_t position : groups[group].KeptPositions(prompt, cell.segment))
        distinct[group].emplace(KeySpan(keys)[position]);
    }
  }
  ModelledSizes sizes{.memory = kWeights};
  for (size_t group = 0; group < groups.size(); ++group) {
    const Bytes segment = groups[group].SegmentSize(cell.segment);
    sizes.memory += segment * BlocksPerRequest(groups[group], cell, workload) * cell.concurrency;
    sizes.distinct_kv += segment * distinct[group].size();
    sizes.largest_segment = std::max(sizes.largest_segment, segment);
  }
  return sizes;
}

absl::StatusOr<std::unique_ptr<Engine>> StartModelledEngine(const Cell& cell,
                                                            const Workload& workload,
                                                            const CpuSplit& cpus) {
  auto engine = std::make_unique<ModelledEngine>(cell, workload, cpus);
  KVTIER_RETURN_IF_ERROR(engine->Allocate());
  return engine;
}

}  // namespace kvtier::bench::gate
