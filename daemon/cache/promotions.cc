#include "daemon/cache/promotions.h"

namespace kvtier::daemon {
namespace {

// Beyond this the bus is not keeping up, and further loads are not promoted.
constexpr size_t kMostWishes = 64;

}  // namespace

void Promotions::Add(std::shared_ptr<Lease> lease, std::vector<TransferItem> loaded) {
  const uint64_t first_use = tiers_.gpu.NextUses(loaded.size());
  if (wishes_.size() < kMostWishes)
    wishes_.push_back({std::move(lease), std::move(loaded), first_use});
  Pump();
}

void Promotions::Pump() {
  const CopyWindow window(tiers_.context.config, {.on_device = true});
  while (!wishes_.empty() && window.HasRoom(running_, running_bytes_)) {
    Wish& wish = wishes_.front();
    Segment& segment = *wish.items[wish.next++].segment;
    // The deepest counts as the oldest, so that a chain's head stays longest.
    const uint64_t moment = wish.first_use + wish.items.size() - wish.next;
    const bool promoted = tiers_.gpu.Use(pool_, segment, moment) || Start(segment, moment);
    if (!promoted || wish.next == wish.items.size()) wishes_.pop_front();
  }
}

bool Promotions::Start(Segment& segment, uint64_t moment) {
  if (segment.ram != RamState::kPresent || !tiers_.gpu.Claim(pool_, segment, moment)) return false;
  ++segment.locks;
  ++running_;
  running_bytes_ += segment.size();
  tiers_.ram.BeginWork();
  tiers_.inventory.Settle(segment);
  tiers_.context.orders.emplace_back(PromoteSegment{segment.id, segment.size(), segment.ram_extents,
                                                    pool_, tiers_.gpu.ExtentsOf(pool_, segment)});
  return true;
}

void Promotions::Done(Segment& segment, bool succeeded) {
  --segment.locks;
  --running_;
  running_bytes_ -= segment.size();
  tiers_.ram.EndWork();
  tiers_.gpu.Filled(pool_, segment, succeeded);
  tiers_.inventory.Settle(segment);
  Pump();
}

}  // namespace kvtier::daemon
