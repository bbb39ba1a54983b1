#include "storage/ssd/budget.h"

#include <algorithm>
#include <numeric>

#include "absl/numeric/int128.h"
#include "base/errors.h"
#include "base/size_text.h"
#include "storage/extent.h"

namespace kvtier {
namespace {

constexpr Bytes kSmallestIndex = KiB(64);
constexpr Bytes kSmallestLog = KiB(192);

// The least whole number of pages, from `low` up to `high`, for which `holds` is true, else `high`.
Bytes FirstThat(Bytes low, Bytes high, const auto& holds) {
  while (low < high) {
    const Bytes middle = low + RoundDown((high - low) / 2, kPageSize);
    holds(middle) ? high = middle : low = middle + kPageSize;
  }
  return high;
}

}  // namespace

SsdBudget SsdBudget::Divide(Bytes share, Bytes tier, Bytes set_aside) {
  tier = std::max(tier, share);
  const auto part_of = [&](Bytes whole, Bytes least) {
    const Bytes part(
        absl::Uint128Low64(absl::uint128(whole.count()) * share.count() / tier.count()));
    return std::max(RoundDown(part, kPageSize), least);
  };
  SsdBudget budget{.total = share};
  budget.index =
      part_of(std::clamp(tier / 64, std::min(tier / 16, MiB(2)), GiB(2)), kSmallestIndex);
  budget.records = budget.index - budget.index / 32 - part_of(KiB(32), {});
  budget.log = part_of(std::clamp(tier / 256, KiB(512), MiB(32)), kSmallestLog);
  // The directory, the manifest, and the trees in which the file system lists a file's extents.
  const Bytes file_system = KiB(64) + share / 4096;
  budget.data = RoundDown(share - budget.index - budget.log - file_system - set_aside, kPageSize);
  return budget;
}

absl::Status CheckBudget(Bytes total, size_t stores) {
  if (total >= kSmallestShare * stores) return absl::OkStatus();
  return Invalid("--ssd {} leaves no room beside the index; give it at least {}", FormatSize(total),
                 FormatSize(kSmallestShare * stores));
}

Bytes ShareThatKeeps(Bytes data, Bytes records, Bytes tier) {
  const Bytes ample = Padded(std::max({data * 2, records * 128, tier})) + kSmallestShare;
  // The index stops growing at some point, and no share keeps more rows than that.
  records = std::min(records, SsdBudget::Divide(ample, tier).records);
  return FirstThat(kSmallestShare, ample, [&](Bytes share) {
    const SsdBudget parts = SsdBudget::Divide(share, tier);
    return parts.data >= data && parts.records >= records;
  });
}

std::vector<Bytes> ShareOut(Bytes total, const std::vector<Bytes>& least,
                            const std::vector<Bytes>& most) {
  const auto shares_at = [&](Bytes level) {
    std::vector<Bytes> shares;
    for (size_t i = 0; i < least.size(); ++i)
      shares.push_back(std::max(least[i], std::min(level, most[i])));
    return shares;
  };
  const Bytes too_high =
      FirstThat(kPageSize, RoundDown(total, kPageSize) + kPageSize, [&](Bytes level) {
        const std::vector<Bytes> shares = shares_at(level);
        return std::accumulate(shares.begin(), shares.end(), Bytes(0)) > total;
      });
  return shares_at(too_high - kPageSize);
}

}  // namespace kvtier
