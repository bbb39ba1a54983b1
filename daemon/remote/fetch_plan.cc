#include "daemon/remote/fetch_plan.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "base/errors.h"
#include "daemon/cache/hit_rules.h"

namespace kvtier::daemon {
namespace {

// Which positions have a group on every shard, here or in the store. It asks the store only when it
// must, and then about a run of positions.
class Availability {
 public:
  Availability(const Survey& local, uint32_t have, uint32_t length, AskStore ask)
      : local_(local), have_(have), length_(length), ask_(ask) {}

  // False once the store has failed.
  bool Has(uint32_t group, uint32_t position) {
    const auto [run, is_new] = runs_.try_emplace({group, (position - have_) / kRun});
    const uint32_t first = position - (position - have_) % kRun;
    if (is_new && status_.ok()) run->second = Look(group, first);
    return (run->second >> (position - first) & 1) != 0;
  }

  const absl::Status& status() const { return status_; }

 private:
  static constexpr uint32_t kRun = 32;

  // A bit for each position.
  uint32_t Look(uint32_t group, uint32_t first) {
    std::vector<SegmentPlace> missing;
    for (uint32_t position = first; position < std::min(first + kRun, length_); ++position) {
      for (uint32_t slot = 0; slot < local_.slots.size(); ++slot) {
        if (local_.slots[slot].group == group && local_.SizeAt(position, slot) == Bytes(0))
          missing.push_back({position, slot});
      }
    }
    uint32_t complete = UINT32_MAX;
    if (missing.empty()) return complete;
    const absl::StatusOr<std::vector<bool>> found = ask_(missing);
    status_ = found.status();
    if (!found.ok()) return 0;
    for (size_t i = 0; i < missing.size(); ++i) {
      if (!(*found)[i]) complete &= ~(1U << (missing[i].position - first));
    }
    return complete;
  }

  const Survey& local_;
  const uint32_t have_;
  const uint32_t length_;
  const AskStore ask_;
  absl::Status status_;
  absl::flat_hash_map<std::pair<uint32_t, uint32_t>, uint32_t> runs_;
};

uint32_t LongestAvailable(const std::vector<Group>& groups, uint32_t have, uint32_t hit,
                          uint32_t length, Availability& available) {
  for (uint32_t group = 0; group < groups.size(); ++group) {
    for (uint32_t position = hit; groups[group].rule == HitRule::kEverySegment && position < length;
         ++position) {
      if (!available.Has(group, position)) length = position;
    }
  }
  // A window's missing position rules out every length that needs it, so the search goes on there.
  for (uint32_t before = 0; length > hit && std::exchange(before, length) != length;) {
    for (uint32_t group = 0; group < groups.size(); ++group) {
      if (groups[group].rule == HitRule::kEverySegment) continue;
      for (uint32_t end = length; length > hit && end > FirstNeeded(groups[group], have, length);
           --end) {
        if (!available.Has(group, end - 1)) length = end - 1;
      }
    }
  }
  return length;
}

}  // namespace

absl::StatusOr<std::vector<SegmentPlace>> PlanFetch(const Shape& shape, const Survey& local,
                                                    uint32_t have, uint32_t hit, AskStore ask) {
  auto length = static_cast<uint32_t>(local.sizes.size() / local.slots.size());
  if (std::ranges::any_of(
          shape.groups, [](const Group& group) { return group.rule != HitRule::kEverySegment; })) {
    Availability available(local, have, length, ask);
    length = LongestAvailable(shape.groups, have, hit, length, available);
    KVTIER_RETURN_IF_ERROR(available.status());
  }
  std::vector<SegmentPlace> wanted;
  for (uint32_t position = have; length > hit && position < length; ++position) {
    for (uint32_t slot = 0; slot < local.slots.size(); ++slot) {
      if (position >= FirstNeeded(shape.groups[local.slots[slot].group], have, length) &&
          local.SizeAt(position, slot) == Bytes(0))
        wanted.push_back({position, slot});
    }
  }
  return wanted;
}

}  // namespace kvtier::daemon
