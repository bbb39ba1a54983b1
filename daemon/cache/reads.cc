#include "daemon/cache/reads.h"

namespace kvtier::daemon {
namespace {

// One failed read drops nothing, but a segment that can never be read must stop being a hit.
// Failures while its whole store is out of service say nothing against it.
constexpr uint8_t kMostFailedReads = 3;
// Enough to measure throughput and not latency.
constexpr Bytes kSampleSize = MiB(32);

}  // namespace

void Reads::ReadAhead(const std::shared_ptr<Lease>& lease, uint32_t position) {
  if (!ssd_.exists()) return;
  lease->ahead_from = position;
  lease->ahead_left = context_.config.read_window;
  ContinueAhead(lease);
}

void Reads::ContinueAhead(const std::shared_ptr<Lease>& lease) {
  RamSpace::Attempts attempts{.numa_node = lease->numa_node};
  Bytes left = std::exchange(lease->ahead_left, {});
  size_t started = 0;
  for (auto next = lease->From(lease->ahead_from); next != lease->segments.end() && left > Bytes(0);
       ++next) {
    Segment& segment = *next->segment;
    if (lease->reach.FastestTier(segment) == Tier::kGpu) continue;
    if (segment.in_ram() || segment.is<Staged>()) continue;
    if (!ssd_.Serves(segment) || reading_[segment.ssd().store] >= MostReading()) return;
    if (started == kStartsInAStep) {
      lease->ahead_from = next->position;
      lease->ahead_left = left;
      return;
    }
    left -= std::min(left, Padded(segment.size()));
    if (segment.is<Reading>()) continue;
    if (Start(segment, RamSpace::Purpose::kReadAhead, attempts)) return;
    Read& read = reads_.at(segment.id());
    read.ahead_for = lease;
    read.is_ahead = true;
    ++started;
  }
}

void Reads::Sample(Segment& segment) {
  const bool first_ever = context_.costs.speeds[Tier::kSsd].is_guess();
  RamSpace::Attempts attempts;
  Bytes size;
  for (Segment* next = &segment;
       next != nullptr && size < std::min(kSampleSize, context_.config.read_window);) {
    if (!ssd_.Serves(*next) || next->leases() > 0 || next->locked()) return;
    const bool was_in_ram = first_ever && next->in_ram();
    if (was_in_ram) ram_.Vacate(*next);
    if (!next->is<SsdOnly>() || Start(*next, RamSpace::Purpose::kSample, attempts)) return;
    Read& read = reads_.at(next->id());
    read.is_ahead = true;
    read.is_sample = !was_in_ram;
    context_.Log(Action::kSample, Tier::kSsd, FactsOf(*next), {true, Reason::kStaleEstimate});
    size += next->size();
    next = next->node().parent == nullptr ? nullptr : next->node().parent->at(next->slot());
  }
}

bool Reads::StoreIsBusy(const Segment& segment) const {
  const Bytes reading = reading_[segment.ssd().store];
  const Bytes size = Padded(segment.size());
  const Bytes extra = MostReading() / 2;
  return reading > Bytes(0) &&
         reading + size >
             MostReading() + (TenantOf(segment).reading + size <= extra ? extra : Bytes(0));
}

std::optional<RamSpace::Lack> Reads::Fetch(Segment& segment, TransferId load,
                                           RamSpace::Attempts& attempts) {
  if (!segment.is<Reading>()) {
    if (StoreIsBusy(segment)) return RamSpace::Lack::kForNow;
    if (const auto lack = Start(segment, RamSpace::Purpose::kLoad, attempts)) return lack;
  }
  reads_[segment.id()].waiters.push_back(load);
  return std::nullopt;
}

std::optional<RamSpace::Lack> Reads::Start(Segment& segment, RamSpace::Purpose purpose,
                                           RamSpace::Attempts& attempts) {
  Tenant& tenant = TenantOf(segment);
  auto claim = ram_.Claim(tenant, segment.size(), purpose, attempts);
  if (const auto* lack = std::get_if<RamSpace::Lack>(&claim)) return *lack;
  inventory_.Move(segment, Reading{std::get<ExtentList>(std::move(claim)), segment.ssd()});
  const SsdCopy& copy = segment.ssd();
  reading_[copy.store] += Padded(segment.size());
  tenant.reading += Padded(segment.size());
  reads_[segment.id()] = {&tenant};
  ram_.BeginWork(tenant);
  const Cause cause = purpose == RamSpace::Purpose::kLoad ? Cause::kRequest : Cause::kReadAhead;
  context_.costs.speeds[Tier::kSsd].Begin({1, segment.size()}, context_.now);
  ssd_.BeginRead({segment.id(), cause, IdentityOf(segment), segment.ram(), copy.extents,
                  copy.checksum, attempts.TakeWait(context_.now),
                  purpose == RamSpace::Purpose::kSample ? kUpkeepFlow : tenant.flow()},
                 copy.store);
  return std::nullopt;
}

std::vector<TransferId> Reads::Complete(const ReadDone& done) {
  Segment& segment = inventory_[done.segment];
  SsdCopy copy = segment.ssd();
  Read read = std::move(reads_.extract(done.segment).mapped());
  const std::shared_ptr<Lease> lease = read.ahead_for.lock();
  if (lease && read.waiters.empty()) lease->unclaimed_timings.Add(done.timings);
  reading_[copy.store] -= Padded(segment.size());
  ssd_.EndRead(copy.store, done.status);
  read.tenant->reading -= Padded(segment.size());
  ram_.EndWork(*read.tenant);
  context_.costs.speeds[Tier::kSsd].End({1, segment.size()}, context_.now);

  if (done.status.ok() && (!read.is_sample || segment.leases() > 0)) {
    ram_.Filled(segment, segment.ram(),
                read.is_ahead ? Tally::kPromotedReadAhead : Tally::kPromotedRequest);
    if (lease) ContinueAhead(lease);
    return std::move(read.waiters);
  }
  ram_.Vacate(segment);
  const bool counts = !done.status.ok() && ssd_.Serves(segment);
  if (absl::IsDataLoss(done.status) || (counts && ++copy.failed_reads == kMostFailedReads)) {
    ssd_.Drop(segment, Tally::kEvictedDamaged);
  } else if (counts) {
    inventory_.Move(segment, SsdOnly{std::move(copy)});
  }
  return std::move(read.waiters);
}

}  // namespace kvtier::daemon
