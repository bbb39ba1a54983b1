#include "daemon/transfer/ssd_shares.h"

#include <numeric>

#include "base/errors.h"
#include "base/size_text.h"
#include "daemon/transfer/driver.h"
#include "daemon/transfer/store_runner.h"

namespace kvtier::daemon {
namespace {

// A disk that hangs while it is opened holds up the others' shares for this long.
constexpr std::chrono::seconds kLongestWaitForOpening{10};
constexpr std::string_view kNotWithinBudget = "the SSD tier is not within its budget yet";

Bytes Sum(const std::vector<Bytes>& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), Bytes(0));
}

// Pinned segments cannot be evicted, so no share goes below them.
std::vector<Bytes> LeastShares(Bytes total, const CacheStatus& cache) {
  std::vector<Bytes> least;
  for (const StoreStatus& store : cache.stores)
    least.push_back(ShareThatKeeps(store.pinned, {}, total));
  return least;
}

// The shares from which no store would have to evict.
std::vector<Bytes> Needs(Bytes total, const CacheStatus& cache) {
  std::vector<Bytes> needs;
  for (const StoreStatus& store : cache.stores)
    needs.push_back(ShareThatKeeps(store.used, store.index_used, total));
  return needs;
}

std::vector<Bytes> SharesOf(Bytes total, const CacheStatus& cache) {
  const std::vector<Bytes> needs = Needs(total, cache);
  if (Sum(needs) <= total) return ShareOut(total, needs, std::vector(needs.size(), total));
  const std::vector<Bytes> least = LeastShares(total, cache);
  return ShareOut(total, Sum(least) <= total ? least : std::vector(needs.size(), kSmallestShare),
                  needs);
}

}  // namespace

SsdShares::SsdShares(Driver& driver, const SsdConfig& config)
    : driver_(driver),
      total_(config.budget),
      min_free_(config.min_free),
      total_is_default_(!config.may_shrink),
      shares_(config.directories.size(), config.budget / config.directories.size()) {}

void SsdShares::EndOpening(bool opened) {
  const Lock lock(mutex_);
  if (opened && !stale_since_) stale_since_ = Clock::now();
  --opening_;
}

void SsdShares::Tend(GiveUp give_up) {
  {
    const Lock lock(mutex_);
    if (!stale_since_) {
      if (!EvenOut()) return;
    } else if (opening_ == 0 || Clock::now() - *stale_since_ >= kLongestWaitForOpening) {
      Divide();
    } else {
      return;
    }
  }
  faults_.Note(kNotWithinBudget, Apply(/*give_back=*/false, give_up));
}

void SsdShares::Settle(GiveUp give_up) {
  {
    const Lock lock(mutex_);
    if (!stale_since_) return;
    Divide();
  }
  faults_.Note(kNotWithinBudget, Apply(/*give_back=*/false, give_up));
}

void SsdShares::Divide() {
  const CacheStatus cache = driver_.CacheNow();
  // A default may have been chosen while a disk was away, and must not cut a store down.
  if (total_is_default_) total_ = std::max(total(), Sum(Needs(total_, cache)));
  shares_ = SharesOf(total_, cache);
  stale_since_.reset();
}

// Moves as many bytes from the large shares to the small ones as have been written since last time.
// The large stores would have had to evict that much anyway.
bool SsdShares::EvenOut() {
  const Bytes equal = total() / shares_.size();
  const size_t large = std::ranges::count_if(shares_, [&](Bytes share) { return share > equal; });
  if (large == 0) return false;
  const CacheStatus cache = driver_.CacheNow();
  const Bytes allocated = cache.counters.tiers[Tier::kSsd].allocated;
  const Bytes written = allocated - std::exchange(written_, allocated);
  std::vector<Bytes> least = LeastShares(total_, cache);
  bool wanted = false;
  for (size_t i = 0; i < shares_.size(); ++i) {
    const StoreStatus& store = cache.stores[i];
    const bool gives = shares_[i] > equal && store.condition != SsdCondition::kOutOfService;
    const Bytes given = gives ? std::min(shares_[i] - equal, Padded(written / large)) : Bytes(0);
    least[i] = std::clamp(least[i], shares_[i] - given, shares_[i]);
    wanted =
        wanted || (shares_[i] < equal && store.condition == SsdCondition::kInService &&
                   ShareThatKeeps(store.used, store.index_used, total_) + equal / 8 > shares_[i]);
  }
  if (!wanted || least == shares_) return false;
  shares_ = ShareOut(total_, least, std::vector(least.size(), total()));
  return true;
}

absl::Status SsdShares::SetLimits(std::optional<Bytes> total, std::optional<Bytes> min_free) {
  const CacheStatus cache = driver_.CacheNow();
  const size_t count = cache.stores.size();
  std::vector<Bytes> shares;
  if (total) {
    KVTIER_RETURN_IF_ERROR(CheckBudget(*total, count));
    if (cache.pinned > SsdBudget::Divide(*total / count, *total).data * count / 2) {
      return Invalid(
          "--ssd {} is too small for the {} that are pinned, which may take half; unpin something "
          "first",
          FormatSize(*total), FormatSize(cache.pinned));
    }
    shares = SharesOf(*total, cache);
    for (size_t i = 0; i < count; ++i) {
      if (cache.stores[i].condition == SsdCondition::kOutOfService) continue;
      if (const absl::Status room =
              driver_.stores()[i]->files().CheckRoomFor(shares[i], min_free.value_or(min_free_));
          !room.ok())
        return Error(room.code(), "--ssd {} {}", FormatSize(*total), Message(room));
    }
  }
  const Lock lock(mutex_);
  min_free_ = min_free.value_or(min_free_);
  for (const auto& store : driver_.stores()) store->files().SetMinFree(min_free_);
  if (!total) return absl::OkStatus();
  total_ = *total;
  total_is_default_ = false;
  shares_ = std::move(shares);
  return absl::OkStatus();
}

absl::Status SsdShares::Apply(bool give_back, GiveUp give_up) {
  const CacheStatus cache = driver_.CacheNow();
  absl::Status status;
  std::vector<bool> applied(cache.stores.size());
  bool any_serves = false;
  // Shares are lowered before others are raised, so that their sum stays within the total.
  for (const bool raising : {false, true}) {
    for (const auto& store : driver_.stores()) {
      {
        const Lock lock(mutex_);
        const Bytes share = shares_[store->id()];
        if (applied[store->id()] || (!raising && share > store->files().budget().total)) continue;
        applied[store->id()] = true;
        store->files().SetShare(share, total_);
      }
      const StoreStatus& known = cache.stores[store->id()];
      const bool serves = known.condition != SsdCondition::kOutOfService;
      // One that is not open is resized when it opens.
      if (!known.attached) continue;
      const absl::Status resized =
          driver_.Resize(*store, give_back ? Reclaim::kAll : Reclaim::kExcess, give_up);
      if (serves) status.Update(resized);
      any_serves = any_serves || serves;
    }
  }
  return any_serves ? status
                    : Error(Code::kUnavailable, "the SSD is out of service: {}",
                            Message(cache.worst_store().reason));
}

}  // namespace kvtier::daemon
