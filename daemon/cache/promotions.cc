#include "daemon/cache/promotions.h"

namespace kvtier::daemon {
namespace {

// Beyond this the bus is not keeping up, and further loads are not promoted.
constexpr size_t kMostWishes = 64;

}  // namespace

void Promotions::Add(std::shared_ptr<Lease> lease, std::vector<TransferItem> loaded) {
  if (wishes_.size() < kMostWishes) wishes_.push_back({std::move(lease), std::move(loaded)});
  Pump();
}

void Promotions::Pump() {
  const CopyWindow window(tiers_.context.config, Site::kDevice);
  while (!wishes_.empty() && window.HasRoom(running_, running_bytes_)) {
    Wish& wish = wishes_.front();
    Segment& segment = *wish.items[wish.next++].segment;
    const bool promoted = segment.gpu != GpuState::kAbsent || Start(segment);
    if (!promoted || wish.next == wish.items.size()) wishes_.pop_front();
  }
}

bool Promotions::Start(Segment& segment) {
  if (segment.ram != RamState::kPresent || !tiers_.gpu.Claim(segment)) return false;
  ++segment.locks;
  ++segment.gpu_locks;
  ++running_;
  running_bytes_ += segment.size();
  tiers_.ram.BeginWork();
  tiers_.inventory.Settle(segment);
  tiers_.context.orders.emplace_back(PromoteSegment{segment.id, segment.size(), segment.ram_extents,
                                                    tiers_.gpu.ExtentsOf(segment)});
  return true;
}

void Promotions::Done(Segment& segment, bool succeeded) {
  --segment.locks;
  --segment.gpu_locks;
  --running_;
  running_bytes_ -= segment.size();
  tiers_.ram.EndWork();
  segment.gpu =
      succeeded && segment.gpu == GpuState::kFilling ? GpuState::kPresent : GpuState::kLeaving;
  if (segment.gpu == GpuState::kPresent)
    tiers_.context.counters.Count(Tier::kGpu, Tally::kPromotedRequest);
  tiers_.inventory.Settle(segment);
  Pump();
}

}  // namespace kvtier::daemon
