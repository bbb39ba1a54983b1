// A policy ranks and judges segments; the cache core decides which of them may leave at all. So
// budgets, leases, holds, pins and the leaves-first rule hold under every policy. Policies do no
// I/O, read no clock and start no thread.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "policy/routing.h"

namespace kvtier {

// Why the SSD is offered a segment that only RAM holds.
enum class Occasion : uint8_t {
  kUse,      // It was published or hit.
  kLeaving,  // RAM needs its room, or a flush is asking.
};

class Policy {
 public:
  virtual ~Policy() = default;

  // The time never goes back.
  virtual void AdvanceTo(Time /*now*/) {}
  // Once for each request, whatever is stored of it.
  virtual void Requested(const Prompt& /*prompt*/) {}
  // A publish begins, with or without a request before it.
  virtual void Offered(const Prompt& /*prompt*/) {}
  // Before Add, for a segment found at start-up. They come oldest first.
  virtual void Recovered(const SegmentFacts& /*segment*/, std::string_view /*parent_key*/) {}

  virtual void Add(const SegmentFacts& segment) = 0;
  // A request or publish passed through these stored segments, given in prompt order.
  virtual void Use(std::span<const SegmentFacts> chain) = 0;

  // Calls alternate for each pool and segment. A segment leaves every pool before its id is reused.
  virtual void Enter(Pool pool, SegmentId segment, Copy copy) = 0;
  virtual void Leave(Pool pool, SegmentId segment) = 0;
  // The member of `pool` that is least worth keeping.
  virtual std::optional<SegmentId> Victim(Pool pool) = 0;
  // A spare copy in Pool::kRam to take instead of waiting for the victim's write, if it prefers
  // that.
  virtual std::optional<SegmentId> SpareVictim() { return std::nullopt; }
  virtual Judgement WhyVictim(Pool pool, SegmentId segment) = 0;

  // `ssd_is_free` says that the write would evict nothing.
  virtual Judgement AdmitToSsd(SegmentId segment, Occasion occasion, bool ssd_is_free) = 0;
  // As a write starts. False if a budget does not allow it after all.
  virtual bool SpendOnWrite(Bytes /*size*/) { return true; }
  // Whether a new segment is worth RAM's room when `victim`, a last copy, has to leave for it.
  // `ssd_is_free` has no value if the SSD takes no writes.
  virtual Judgement AdmitToRam(const SegmentFacts& offered, SegmentId victim,
                               std::optional<bool> ssd_is_free) = 0;
  virtual Judgement PromoteToGpu(SegmentId segment, SegmentId victim) = 0;

  // `options` is not empty. `now` is the transfers' clock, which AdvanceTo's need not be.
  virtual Route ChooseRoute(const Prompt& prompt, uint32_t have,
                            std::span<const RouteOption> options, Time now) = 0;
  // Whether it keeps from the SSD on an estimate, or has none, so that only a read ordered for the
  // purpose can correct it.
  virtual bool DoubtsSsd() const { return false; }

  // Whether what a restore has read from the SSD and delivered competes for RAM at once, so that a
  // long restore passes through without flushing it. Otherwise that stays until the lease ends.
  virtual bool RecyclesRestores() const { return false; }

  // Keys of which it keeps a history.
  virtual size_t remembered() const { return 0; }
};

// `costs` must outlive the policy.
std::unique_ptr<Policy> MakePolicy(const PolicyConfig& config, size_t most_remembered,
                                   const Costs& costs);

}  // namespace kvtier
