#include "daemon/cache/reads.h"

namespace kvtier::daemon {
namespace {

// One failed read drops nothing, but a segment that can never be read must stop being a hit.
// Failures while the whole SSD is out of service say nothing against it.
constexpr uint8_t kMostFailedReads = 3;
// Enough to measure throughput and not latency.
constexpr Bytes kSampleSize = MiB(32);

}  // namespace

void Reads::ReadAhead(const std::shared_ptr<Lease>& lease, uint32_t position) {
  if (!tiers_.health.serves()) return;
  RamSpace::Patience patience;
  Bytes window;
  for (auto next = lease->From(position); next != lease->segments.end(); ++next) {
    Segment& segment = *next->segment;
    if (lease->reach.FastestTier(segment) == Tier::kGpu) continue;
    if (segment.ram != RamState::kAbsent && segment.ram != RamState::kReading) continue;
    if (window >= tiers_.context.config.io_window || reading_ >= tiers_.ram.capacity() / 2) return;
    window += Padded(segment.size());
    if (segment.ram == RamState::kReading) continue;
    if (!segment.stored() || Start(segment, RamSpace::Purpose::kReadAhead, patience)) return;
    reads_[segment.id] = {.ahead_for = lease, .is_ahead = true};
  }
}

void Reads::Sample(Segment& segment) {
  const bool first_ever = tiers_.context.costs.speeds[Tier::kSsd].is_guess();
  RamSpace::Patience patience;
  Bytes size;
  for (Segment* next = &segment;
       next != nullptr && size < std::min(kSampleSize, tiers_.context.config.io_window);) {
    if (next->ssd != SsdState::kPresent || next->leases + next->locks > 0) return;
    const bool was_in_ram = first_ever && next->ram == RamState::kPresent;
    if (was_in_ram) tiers_.ram.Vacate(*next);
    if (next->ram != RamState::kAbsent || Start(*next, RamSpace::Purpose::kSample, patience))
      return;
    reads_[next->id] = {.is_ahead = true, .is_sample = !was_in_ram};
    tiers_.context.Log(Action::kSample, Tier::kSsd, FactsOf(*next), {true, Reason::kStaleEstimate});
    size += next->size();
    next = next->node->parent == nullptr ? nullptr : next->node->parent->at(next->slot);
  }
}

std::optional<RamSpace::Lack> Reads::Fetch(Segment& segment, TransferId load,
                                           RamSpace::Patience& patience) {
  if (segment.ram != RamState::kReading) {
    // Reads that hang keep their RAM, so they get half of it at most.
    if (reading_ > Bytes(0) && reading_ + Padded(segment.size()) > tiers_.ram.capacity() / 2)
      return RamSpace::Lack::kForNow;
    if (const auto lack = Start(segment, RamSpace::Purpose::kLoad, patience)) return lack;
  }
  reads_[segment.id].waiters.push_back(load);
  return std::nullopt;
}

std::optional<RamSpace::Lack> Reads::Start(Segment& segment, RamSpace::Purpose purpose,
                                           RamSpace::Patience& patience) {
  auto claim = tiers_.ram.Claim(segment.size(), purpose, patience);
  if (const auto* lack = std::get_if<RamSpace::Lack>(&claim)) return *lack;
  segment.ram_extents = std::get<ExtentList>(std::move(claim));
  segment.ram = RamState::kReading;
  reading_ += Padded(segment.size());
  tiers_.health.Begin(SsdHealth::Op::kRead);
  tiers_.ram.BeginWork();
  tiers_.inventory.Settle(segment);
  const Cause cause = purpose == RamSpace::Purpose::kLoad ? Cause::kRequest : Cause::kReadAhead;
  tiers_.context.costs.speeds[Tier::kSsd].Begin({1, segment.size()}, tiers_.context.now);
  tiers_.context.orders.emplace_back(
      ReadSegment{segment.id, cause, IdentityOf(segment), segment.ram_extents, segment.ssd_extents,
                  segment.checksum, patience.TakeWait(tiers_.context.now)});
  return std::nullopt;
}

std::vector<TransferId> Reads::Done(Segment& segment, const absl::Status& status,
                                    const Timings& timings) {
  Read read = std::move(reads_.extract(segment.id).mapped());
  if (const auto lease = read.ahead_for.lock(); lease && read.waiters.empty())
    lease->unclaimed_timings.Add(timings);
  reading_ -= Padded(segment.size());
  const bool damaged = absl::IsDataLoss(status);
  tiers_.health.End(SsdHealth::Op::kRead, damaged ? absl::OkStatus() : status);
  tiers_.ram.EndWork();
  tiers_.context.costs.speeds[Tier::kSsd].End({1, segment.size()}, tiers_.context.now);

  if (status.ok() && read.is_sample && segment.leases == 0) {
    tiers_.ram.Vacate(segment);
  } else if (status.ok()) {
    segment.failed_reads = 0;
    tiers_.ram.Filled(segment, read.is_ahead ? Tally::kPromotedReadAhead : Tally::kPromotedRequest);
    tiers_.inventory.Settle(segment);
  } else {
    tiers_.ram.Vacate(segment);
    if (damaged || (tiers_.health.serves() && ++segment.failed_reads == kMostFailedReads)) {
      segment.failed_reads = 0;
      tiers_.ssd.Drop(segment, Tally::kEvictedDamaged);
    }
  }
  return std::move(read.waiters);
}

}  // namespace kvtier::daemon
