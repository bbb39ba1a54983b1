#include "daemon/cache/leases.h"

#include <algorithm>

#include "base/errors.h"
#include "base/limits.h"
#include "daemon/cache/misses.h"

namespace kvtier::daemon {

namespace {

void CountLookup(CacheCounters& counters, Namespace& space, const AcquireCall& call,
                 const Acquired& answer) {
  const uint32_t have = call.have;
  const uint32_t wanted = call.chain.keys.size();
  const Tokens per_position = space.shape().tokens_per_segment;
  const Tokens requested = per_position * (wanted - have) + call.tail;
  if (requested == Tokens(0)) return;
  const Hit& hit = answer.hit;
  ++counters.requests;
  counters.requested_tokens += requested;
  ++counters.misses[answer.miss.reason];
  space.Count([&](Series& totals) {
    ++totals.traffic.requests;
    totals.traffic.requested_tokens += requested;
    totals.traffic.hit_tokens += per_position * (hit.length - have);
    ++totals.traffic.misses[answer.miss.reason];
  });
  if (answer.miss.reason == MissReason::kOtherNamespace)
    space.differing_fields = answer.miss.differing_fields;
  if (have == wanted) return;
  const Tally miss =
      answer.declined == Decline::kNone ? Tally::kMissNotStored : Tally::kMissDeclined;
  if (hit.length == have && miss == Tally::kMissNotStored)
    counters.Count(Tier::kRam, Tally::kColdNotStored);
  for (const Tier tier : kTiers) {
    const uint32_t served = hit.PositionsIn(tier);
    counters.tiers[tier].hit_tokens += per_position * served;
    if (served == 0) {
      counters.Count(tier, hit.length == have ? miss : Tally::kMissOtherTier);
    } else if (served < hit.length - have) {
      counters.Count(tier, Tally::kPartialHitOtherTier);
    } else {
      counters.Count(tier, hit.length < wanted ? Tally::kPartialHitPrefixEnds : Tally::kHit);
    }
  }
}

// Tenants take turns at the SSD, so a tenant waits for its own reads, and for as many of the
// others'.
double ShareOfSsdQueue(CoreContext& context, const Tenant& tenant) {
  const Bytes all = context.costs.speeds[Tier::kSsd].queued();
  if (all == Bytes(0) || !context.tenants.HasRival(tenant)) return 1;
  return std::min(2 * static_cast<double>((tenant.reading + tenant.expected_reads).count()) /
                      static_cast<double>(all.count()),
                  1.0);
}

// A lease whose unwritten tail filled RAM would leave no room to read its head from the SSD.
void LeaveRoomToRead(const Namespace& space, const std::vector<Node*>& chain, uint32_t have,
                     Bytes ram, std::vector<RouteOption>& options) {
  if (options.empty() || options.back().work[Tier::kSsd].segments == 0) return;
  Bytes unwritten;
  Bytes largest_read;
  for (const auto& [position, segment] : SegmentsOfHit(space, chain, have, options.back().length)) {
    const Bytes size = Padded(segment->size());
    if (segment->is<RamOnly>()) unwritten += size;
    if (!segment->in_ram()) largest_read = std::max(largest_read, size);
    while (unwritten + largest_read > ram && !options.empty() && options.back().length > position)
      options.pop_back();
  }
}

size_t ArgumentsOf(const AcquireCall& call, const Namespace& space) {
  return absl::HashOf(&space, call.chain.keys.packed, call.chain.keys.key_bytes, call.have);
}

}  // namespace

Lease::Lease(Inventory& inventory, const Namespace& in, uint32_t from,
             std::vector<PlacedSegment> needed, Reach of_loaders)
    : space(in),
      have(from),
      segments(std::move(needed)),
      reach(std::move(of_loaders)),
      hit(DescribeHit(segments, have, reach)),
      inventory_(inventory) {
  for (const PlacedSegment& placed : segments) inventory_.AddLease(*placed.segment);
}

Lease::~Lease() {
  for (const PlacedSegment& placed : segments) inventory_.RemoveLease(*placed.segment);
}

void Lease::CountRestore(const LoadFinished& result, CoreContext& context) {
  CacheCounters& counters = context.counters;
  const Tokens per_position = space.shape().tokens_per_segment;
  if (result.valid_length > restored_length_) {
    const Tokens start = per_position * std::exchange(restored_length_, result.valid_length);
    const Tokens restored = per_position * result.valid_length - start;
    counters.restored_tokens += restored;
    const double saved = context.costs.Prefill(space.id()).SecondsFor(start, restored);
    space.Count([&](Series& totals) { totals.traffic.saved_seconds += saved; });
  }
  if (result.shortfall == Shortfall::kNone || std::exchange(fell_short_, true)) return;
  counters.lost_tokens += per_position * (hit.length - result.valid_length);
  static constexpr std::array<std::pair<Tier, Tally>, Index(Shortfall::kDeviceError)> kByShortfall =
      {{{Tier::kSsd, Tally::kColdDamaged},
        {Tier::kSsd, Tally::kColdReadError},
        {Tier::kRam, Tally::kColdNoRoom},
        {Tier::kRam, Tally::kColdCancelled},
        {Tier::kRam, Tally::kColdDeviceError}}};
  const auto [tier, tally] = kByShortfall[Index(result.shortfall) - 1];
  counters.Count(tier, tally);
}

void Lease::CountExpiry(CacheCounters& counters) {
  if (!is_loan && !std::exchange(fell_short_, true))
    counters.lost_tokens += space.shape().tokens_per_segment * (hit.length - restored_length_);
}

std::vector<PlacedSegment>::const_iterator Lease::From(uint32_t position) const {
  return std::partition_point(segments.begin(), segments.end(), [&](const PlacedSegment& placed) {
    return placed.position < position;
  });
}

Segment* Lease::Find(uint32_t position, size_t slot) const {
  for (auto next = From(position); next != segments.end() && next->position == position; ++next) {
    if (next->segment->slot() == slot) return next->segment;
  }
  return nullptr;
}

absl::StatusOr<Leases::Grant> Leases::Acquire(const AcquireCall& call, Namespace& space) {
  const KeySpan keys = call.chain.keys;
  WorkerState& worker = workers_[call.worker];
  const bool named = !call.request_id.empty();
  const Fingerprint request = absl::HashOf(call.request_id);
  const Fingerprint arguments = named ? ArgumentsOf(call, space) : 0;

  Grant grant;
  const auto earlier = named ? worker.requests.find(request) : worker.requests.end();
  const bool repeated = earlier != worker.requests.end();
  if (const auto live = repeated ? entries_.find(earlier->second) : entries_.end();
      live != entries_.end()) {
    if (live->second.arguments == arguments) {
      SetExpiry(live->first, live->second, call.lease_time);
      return Grant{
          {live->second.lease->hit, live->first, live->second.declined, true, live->second.miss}};
    }
    grant.replaced = live->first;
  } else if (worker.leases.size() >= kMaxLeasesPerWorker) {
    return Error(Code::kResourceExhausted,
                 "this worker holds {} leases, which is the limit; release some",
                 kMaxLeasesPerWorker);
  }

  KVTIER_ASSIGN_OR_RETURN(const std::vector<Node*> chain, chains_.Find(space, keys));
  chains_.Link(chain);
  context_.NoteActive(space.tenant());
  space.last_use = context_.unix_time();
  if (!repeated && !chain.empty()) inventory_.policy().Requested({space.id(), keys});
  Reach reach(space, ssd_.serving(), call.pools);
  std::vector<RouteOption> options = RouteOptions(space, chain, call.have, reach);
  LeaveRoomToRead(
      space, chain, call.have,
      std::min(context_.config.ram, space.tenant().quota.ram.limit.value_or(context_.config.ram)),
      options);
  const uint32_t longest = options.empty() ? call.have : options.back().length;
  Miss& miss = grant.answer.miss;
  if (longest < keys.size()) miss = ExplainMiss(context_, space, keys[longest], reach);
  // Without full attention, a prompt is stored only at its end.
  if (miss.reason == MissReason::kNeverSeen && !context_.costs.facts(space.id()).has_full_attention)
    miss = ExplainMiss(context_, space, keys[keys.size() - 1], reach);
  uint32_t length = call.have;
  grant.answer.declined = Route(call, space, options, repeated, length);
  grant.answer.repeated = repeated;
  auto lease =
      std::make_shared<Lease>(inventory_, space, call.have,
                              SegmentsOfHit(space, chain, call.have, length), std::move(reach));
  lease->numa_node = call.numa_node;
  grant.answer.hit = lease->hit;
  if (!repeated) {
    CountLookup(context_.counters, space, call, grant.answer);
    Use(space, chain, call.have, lease->segments);
  }
  if (grant.answer.declined != Decline::kNone) {
    const std::vector<PlacedSegment> stored = SegmentsOfHit(space, chain, length, longest);
    if (!repeated) Use(space, chain, 0, stored);
    for (const PlacedSegment& placed : stored) {
      if (!placed.segment->is<SsdOnly>()) continue;
      inventory_.Move(*placed.segment, SsdOnly{placed.segment->ssd(), /*being_recomputed=*/true});
      grant.declined_on_ssd = placed.segment;
    }
  }
  if (!repeated) {
    Pass(space, chain, longest);
    NotePrefill(worker, space, length, chain.size());
  }
  if (length > call.have) {
    grant.answer.lease = call.fresh_id;
    grant.is_new = true;
    worker.leases.insert(call.fresh_id);
    Entry& entry = entries_[call.fresh_id] = {
        std::move(lease), call.worker, arguments, {}, grant.answer.declined, grant.answer.miss};
    SetExpiry(call.fresh_id, entry, call.lease_time);
  }
  if (named) Remember(worker, request, grant.answer.lease);
  return grant;
}

bool Leases::Renews(const AcquireCall& call, const Namespace& space) const {
  const auto worker = workers_.find(call.worker);
  if (call.request_id.empty() || worker == workers_.end()) return false;
  const auto earlier = worker->second.requests.find(absl::HashOf(call.request_id));
  if (earlier == worker->second.requests.end()) return false;
  const auto live = entries_.find(earlier->second);
  return live != entries_.end() && live->second.arguments == ArgumentsOf(call, space);
}

absl::Status Leases::Lend(WorkerId worker, const Namespace& space, Segment* segment, LeaseId id) {
  Reach reach(space, ssd_.serving(), {});
  if (!reach.Serves(segment)) return absl::NotFoundError("the segment is not stored");
  auto lease = std::make_shared<Lease>(inventory_, space, 0, std::vector{PlacedSegment{0, segment}},
                                       std::move(reach));
  lease->is_loan = true;
  workers_[worker].leases.insert(id);
  Entry& entry = entries_[id] = {std::move(lease), worker};
  SetExpiry(id, entry, kMaxHoldTime);
  return absl::OkStatus();
}

// Sets `length`, and says why it is not the longest.
Decline Leases::Route(const AcquireCall& call, const Namespace& space,
                      const std::vector<RouteOption>& options, bool repeated, uint32_t& length) {
  if (options.empty()) return Decline::kNone;
  const kvtier::Route route = inventory_.policy().ChooseRoute(
      {space.id(), call.chain.keys},
      {call.have, Seconds(std::max(workers_[call.worker].prefills_end - context_.now, Duration())),
       ShareOfSsdQueue(context_, space.tenant())},
      options, context_.now);
  length = route.length;
  const auto chosen = std::ranges::find(options, length, &RouteOption::length);
  const PerTier<Work> taken = chosen == options.end() ? PerTier<Work>() : chosen->work;
  // Under the slowest tier that it needs beyond `less`.
  const auto log = [&](Action action, const PerTier<Work>& work, const PerTier<Work>& less,
                       const Judgement& why) {
    Work total;
    Tier slowest = Tier::kGpu;
    for (const Tier tier : kTiers) {
      if (work[tier].bytes <= less[tier].bytes || work[tier].segments <= less[tier].segments)
        continue;
      (total += work[tier]) -= less[tier];
      slowest = tier;
    }
    context_.decisions.Add(context_.now, action, slowest, space.record.model, total.segments,
                           total.bytes, why);
    return slowest;
  };
  if (length > call.have) log(Action::kRestore, taken, {}, route.taken);
  if (length == options.back().length) return Decline::kNone;
  const Tier tier = log(Action::kDecline, options.back().work, taken, route.declined);
  const bool queued = route.declined.reason == Reason::kQueueTooLong;
  if (!repeated)
    context_.counters.Count(std::max(tier, Tier::kRam),
                            queued ? Tally::kColdQueueTooLong : Tally::kColdSlowerThanPrefill);
  return queued ? Decline::kQueueTooLong : Decline::kSlowerThanPrefill;
}

// What the engine already has is in use too, though it is not restored.
void Leases::Use(const Namespace& space, const std::vector<Node*>& chain, uint32_t have,
                 const std::vector<PlacedSegment>& stored) {
  std::vector<Segment*> used;
  for (uint32_t position = 0; position < have; ++position) {
    for (size_t slot = 0; chain[position] != nullptr && slot < space.slot_count(); ++slot) {
      Segment* segment = chain[position]->StoredAt(slot);
      if (segment != nullptr && space.RuleOf(slot) == HitRule::kEverySegment)
        used.push_back(segment);
    }
  }
  for (const PlacedSegment& placed : stored) used.push_back(placed.segment);
  chains_.Use(used);
}

// `stored` is the length of the longest hit, whether or not it was declined.
void Leases::Pass(const Namespace& space, const std::vector<Node*>& chain, uint32_t stored) {
  std::vector<SegmentFacts> unused;
  for (size_t slot = 0; slot < space.slot_count(); ++slot) {
    const bool is_full = space.RuleOf(slot) == HitRule::kEverySegment;
    for (size_t position = is_full ? stored : 0; position < chain.size(); ++position) {
      const Segment* segment =
          chain[position] == nullptr ? nullptr : chain[position]->StoredAt(slot);
      if (segment != nullptr) unused.push_back(FactsOf(*segment));
    }
  }
  inventory_.policy().Pass(unused);
}

// The cap keeps a prefill cost that is estimated too high from adding up without end.
void Leases::NotePrefill(WorkerState& worker, const Namespace& space, size_t from, size_t to) {
  constexpr std::chrono::seconds kLongestQueue{10};
  const Tokens per_position = space.shape().tokens_per_segment;
  const double seconds = context_.costs.Prefill(space.id())
                             .SecondsFor(per_position * from, per_position * (to - from));
  worker.prefills_end = std::min(std::max(worker.prefills_end, context_.now) +
                                     FromSeconds(std::min(seconds, Seconds(kLongestQueue))),
                                 context_.now + kLongestQueue);
}

void Leases::Remember(WorkerState& worker, Fingerprint request, LeaseId lease) {
  if (!worker.requests.insert_or_assign(request, lease).second) return;
  worker.request_order.push_back(request);
  if (worker.request_order.size() > kMaxLeasesPerWorker) {
    worker.requests.erase(worker.request_order.front());
    worker.request_order.pop_front();
  }
}

void Leases::SetExpiry(LeaseId id, Entry& entry, Duration lease_time) {
  by_expiry_.erase({entry.expiry, id});
  entry.expiry = context_.now + lease_time;
  entry.lease->last_active = context_.now;
  by_expiry_.emplace(entry.expiry, id);
}

std::shared_ptr<Lease> Leases::Find(LeaseId id) const {
  const auto found = entries_.find(id);
  return found == entries_.end() ? nullptr : found->second.lease;
}

bool Leases::IsOwner(WorkerId worker, LeaseId id) const {
  const auto found = entries_.find(id);
  return found != entries_.end() && found->second.owner == worker;
}

void Leases::End(LeaseId id) {
  const auto found = entries_.find(id);
  by_expiry_.erase({found->second.expiry, id});
  if (const auto owner = workers_.find(found->second.owner); owner != workers_.end())
    owner->second.leases.erase(id);
  entries_.erase(found);
}

std::vector<LeaseId> Leases::Expired() const {
  std::vector<LeaseId> expired;
  for (const auto& [expiry, id] : by_expiry_) {
    if (expiry > context_.now) break;
    expired.push_back(id);
  }
  return expired;
}

std::vector<LeaseId> Leases::Outdated() const {
  std::vector<LeaseId> outdated;
  for (const auto& [expiry, id] : by_expiry_) {
    if (entries_.at(id).lease->space.outdated) outdated.push_back(id);
  }
  return outdated;
}

void Leases::ListIdle(WorkerId except, Time before, std::vector<IdleClaim>& claims) const {
  for (const auto& [id, entry] : entries_) {
    const Lease& lease = *entry.lease;
    if (entry.owner == except || lease.last_active > before) continue;
    Bytes ram;
    for (const auto& [position, segment] : lease.segments) {
      const bool can_go_back = ssd_.Serves(*segment) && !segment->locked();
      if (segment->in_ram() && !can_go_back) ram += Padded(segment->size()) / segment->leases();
    }
    // The positions before `have` cannot leave either.
    claims.push_back({&lease.space.tenant(), lease.last_active, id,
                      ram / (lease.hit.length - lease.have) * lease.hit.length});
  }
}

std::vector<LeaseId> Leases::ForgetWorker(WorkerId worker) {
  const auto forgotten = workers_.extract(worker);
  if (forgotten.empty()) return {};
  return {forgotten.mapped().leases.begin(), forgotten.mapped().leases.end()};
}

}  // namespace kvtier::daemon
