// A policy decides what to admit, evict and restore. It chooses only among segments that the cache
// core allows to leave, so no policy can break a budget, evict what is in use or pinned, or drop a
// prompt's head before its tail. Policies do no I/O, read no clock and start no thread.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "kvtier/report.h"
#include "policy/routing.h"

namespace kvtier {

// Why the core asks whether to write a segment from RAM to the SSD.
enum class Occasion : uint8_t {
  kUse,      // The segment was just published or hit.
  kLeaving,  // The segment is about to be evicted from RAM, or a flush is running.
};

class Policy {
 public:
  virtual ~Policy() = default;

  // The time never goes back.
  virtual void AdvanceTo(Time /*now*/) {}
  // Called once for each request, whether or not any of the prompt is stored.
  virtual void Requested(const Prompt& /*prompt*/) {}
  // Called when a publish begins, whether or not a request for the prompt came first.
  virtual void Offered(const Prompt& /*prompt*/) {}
  // A worker has reported on the request whose prompt ends with `last_key`.
  virtual void Told(SpaceId /*space*/, std::string_view /*last_key*/, Hint /*hint*/,
                    Tokens /*answer*/) {}

  virtual void Add(const SegmentFacts& segment) = 0;
  // In place of Add, for a segment that a store's index lists. Each store's come in order of
  // writing.
  virtual void Recover(const SegmentFacts& segment, std::string_view parent_key, Usage usage,
                       UnixTime now) = 0;
  // A request or publish passed through these stored segments, given in prompt order.
  virtual void Use(std::span<const SegmentFacts> chain) = 0;
  // After Use, for the segments of the request's prompt that are stored but were of no use to it,
  // such as the sliding windows of its earlier turns.
  virtual void Pass(std::span<const SegmentFacts> /*unused*/) {}

  // For one pool and segment, Enter and Leave alternate. A segment leaves every pool before its id
  // is reused. `copy` is the store that has a copy of the segment, if any has.
  virtual void Enter(Pool pool, SegmentId segment, std::optional<StoreId> copy) = 0;
  virtual void Leave(Pool pool, SegmentId segment) = 0;
  // The tenant's member of `pool` that is least worth keeping; see RankedUnder. `store` narrows
  // Pool::kSsd to one store.
  virtual std::optional<SegmentId> Victim(Pool pool, TenantId tenant,
                                          std::optional<StoreId> store) = 0;
  // Whether `one` is less worth keeping than `other`. Both are in `pool`.
  virtual bool GoesBefore(Pool pool, SegmentId one, SegmentId other) const = 0;
  // Asked when RAM's victim is not on the SSD yet. The policy may name a segment of the same tenant
  // in Pool::kRam that the SSD already holds, to be evicted now while the victim is being written.
  virtual std::optional<SegmentId> SpareVictim(TenantId /*tenant*/) { return std::nullopt; }
  virtual Judgement WhyVictim(Pool pool, SegmentId segment) = 0;

  // `ssd_is_free` says that the write would evict nothing.
  virtual Judgement AdmitToSsd(SegmentId segment, Occasion occasion, bool ssd_is_free) = 0;
  // Charges a starting write to the budget. False skips the write, unless the segment is pinned.
  virtual bool SpendOnWrite(Bytes /*size*/) { return true; }
  // Whether to store the new segment `offered` at the price of evicting `victim`, which only RAM
  // holds. `ssd_is_free` is as for AdmitToSsd, and has no value if the SSD takes no writes.
  virtual Judgement AdmitToRam(const SegmentFacts& offered, SegmentId victim,
                               std::optional<bool> ssd_is_free) = 0;
  virtual Judgement PromoteToGpu(SegmentId segment, SegmentId victim) = 0;

  // Chooses how much of a hit to restore. `options` is not empty. `now` is on the clock that times
  // transfers, which may differ from AdvanceTo's clock.
  virtual Route ChooseRoute(const Prompt& prompt, EngineState engine,
                            std::span<const RouteOption> options, Time now) = 0;
  // True if the policy avoids the SSD as too slow, or has no measurement of it. The core then
  // orders a sample read now and then, since no restore would correct the estimate.
  virtual bool DoubtsSsd() const { return false; }

  // If true, a segment read from the SSD may leave RAM as soon as the worker has received it, so a
  // long restore does not push everything else out of RAM. If false, it stays until its lease ends.
  virtual bool RecyclesRestores() const { return false; }

  // What the policy has learned, in its own encoding, for the indexes to keep across a restart: of
  // one segment, and of the traffic as a whole. Relearn must ignore what it cannot decode.
  virtual uint64_t ReuseOf(const SegmentFacts& /*segment*/) const { return 0; }
  virtual std::string Learned() const { return {}; }
  virtual void Relearn(std::string_view /*learned*/) {}

  // The number of keys whose history the policy keeps. MakePolicy's `most_remembered` limits it.
  virtual size_t remembered() const { return 0; }
};

// `costs` must outlive the policy.
std::unique_ptr<Policy> MakePolicy(const PolicyConfig& config, size_t most_remembered,
                                   const Costs& costs);

}  // namespace kvtier
