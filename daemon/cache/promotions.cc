#include "daemon/cache/promotions.h"

namespace kvtier::daemon {
namespace {

// Beyond this the bus is not keeping up, and further loads are not promoted.
constexpr size_t kMostWishes = 64;

}  // namespace

void Promotions::Add(std::shared_ptr<Lease> lease, std::vector<TransferItem> loaded) {
  const uint64_t first_use = gpu_.NextUses(loaded.size());
  if (wishes_.size() < kMostWishes)
    wishes_.push_back({std::move(lease), std::move(loaded), first_use});
  Pump();
}

void Promotions::Pump() {
  const CopyWindow window(context_.config, {.on_device = true});
  while (!wishes_.empty() && window.HasRoom(running_, running_bytes_)) {
    Wish& wish = wishes_.front();
    Segment& segment = *wish.items[wish.next++].segment;
    // The deepest counts as the oldest, so that a chain's head stays longest.
    const uint64_t moment = wish.first_use + wish.items.size() - wish.next;
    const bool promoted = gpu_.Use(pool_, segment, moment) || Start(segment, moment);
    if (!promoted || wish.next == wish.items.size()) wishes_.pop_front();
  }
}

bool Promotions::Start(Segment& segment, uint64_t moment) {
  if (!segment.in_ram() || !gpu_.Claim(pool_, segment, moment)) return false;
  inventory_.Lock(segment);
  ++running_;
  running_bytes_ += segment.size();
  ram_.BeginWork(TenantOf(segment));
  context_.orders.emplace_back(PromoteSegment{segment.id(), segment.size(), segment.ram(), pool_,
                                              gpu_.ExtentsOf(pool_, segment)});
  return true;
}

void Promotions::Done(Segment& segment, bool succeeded) {
  --running_;
  running_bytes_ -= segment.size();
  ram_.EndWork(TenantOf(segment));
  gpu_.Filled(pool_, segment, succeeded);
  inventory_.Unlock(segment);
  Pump();
}

}  // namespace kvtier::daemon
