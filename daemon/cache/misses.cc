#include "daemon/cache/misses.h"

#include <algorithm>

#include "base/namespace_fields.h"

namespace kvtier::daemon {
namespace {

// A tenant may have thousands of namespaces, and a miss must stay cheap.
constexpr size_t kMostLookedAt = 64;

bool HasAnySegment(const Node* node) {
  return node != nullptr && std::ranges::any_of(node->slots, [](const Segment* segment) {
           return segment != nullptr && segment->stored();
         });
}

// Of the namespaces that have the key, the one that differs least is the likeliest to be meant.
Miss InOtherNamespace(const Namespace& space, std::string_view key) {
  const std::vector<Namespace*>& spaces = space.tenant().spaces;
  Miss nearest;
  for (size_t i = spaces.size() - std::min(spaces.size(), kMostLookedAt); i < spaces.size(); ++i) {
    const Namespace& other = *spaces[i];
    // One whose tenant is unknown only counts as the default tenant's.
    if (&other == &space || other.outdated || !other.record.tenant ||
        other.record.model != space.record.model || !HasAnySegment(other.Find(key)))
      continue;
    std::vector<std::string> fields = DifferingFields(space.record.fields, other.record.fields);
    for (std::string& name : DifferingFields(space.shape(), other.shape()))
      fields.push_back(std::move(name));
    if (nearest.differing_fields.empty() ||
        (!fields.empty() && fields.size() < nearest.differing_fields.size()))
      nearest = {MissReason::kOtherNamespace, std::nullopt, std::move(fields)};
  }
  return nearest;
}

}  // namespace

Miss ExplainMiss(CoreContext& context, const Namespace& space, std::string_view key,
                 const Reach& reach) {
  const Node* node = space.Find(key);
  size_t stored = 0;
  for (size_t slot = 0; node != nullptr && slot < space.slot_count(); ++slot) {
    if (node->StoredAt(slot) == nullptr) continue;
    if (!reach.Serves(node->at(slot))) return {MissReason::kUnavailable};
    ++stored;
  }
  if (stored == space.slot_count())
    return {};  // The hit was cut short to leave room for its reads.
  if (Miss left = context.departures.Of(space.record.digest, key, context.now);
      left.reason != MissReason::kNone)
    return left;
  if (stored > 0) return {MissReason::kIncomplete};
  Miss elsewhere = InOtherNamespace(space, key);
  return elsewhere.reason == MissReason::kNone ? Miss{MissReason::kNeverSeen} : elsewhere;
}

}  // namespace kvtier::daemon
