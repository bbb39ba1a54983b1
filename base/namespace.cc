#include "kvtier/namespace.h"

#include <utility>

#include "base/enum_array.h"
#include "base/errors.h"
#include "base/limits.h"
#include "base/sha256.h"

namespace kvtier {
namespace {

std::array<std::pair<std::string_view, std::string_view>, 11> TextFields(
    const NamespaceSpec& spec) {
  return {{{"model", spec.model},
           {"engine", spec.engine},
           {"engine_format", spec.engine_format},
           {"weights", spec.weights},
           {"quantization", spec.quantization},
           {"key_dtype", spec.key_dtype},
           {"value_dtype", spec.value_dtype},
           {"rope", spec.rope},
           {"layout", spec.layout},
           {"hash_scheme", spec.hash_scheme},
           {"tenant", spec.tenant}}};
}

absl::Status Validate(const Group& group) {
  if (group.rule > HitRule::kSnapshot) return Invalid("rule {} is unknown", Index(group.rule));
  if (group.rule == HitRule::kTrailingWindow && group.window_segments == 0) {
    return Invalid("window_segments is 0; a trailing window needs at least 1");
  }
  if (group.rule != HitRule::kTrailingWindow && group.window_segments != 0) {
    return Invalid("window_segments is {}, but the rule is not a trailing window",
                   group.window_segments);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Validate(const Shape& shape) {
  if (shape.tokens_per_segment == Tokens(0) || shape.tokens_per_segment > kMaxTokensPerSegment) {
    return Invalid("tokens_per_segment is {}; it must be 1 to {}", shape.tokens_per_segment.count(),
                   kMaxTokensPerSegment.count());
  }
  if (shape.groups.empty() || shape.groups.size() > kMaxGroups) {
    return Invalid("groups has {} entries; it must have 1 to {}", shape.groups.size(), kMaxGroups);
  }
  for (size_t i = 0; i < shape.groups.size(); ++i) {
    KVTIER_RETURN_IF_ERROR(Within(fmt::format("groups[{}]", i), Validate(shape.groups[i])));
  }
  const uint64_t shards = uint64_t{shape.tensor_parallel} * shape.pipeline_parallel;
  if (shards == 0 || shards > kMaxShards) {
    return Invalid("tensor_parallel {} times pipeline_parallel {} must be 1 to {}",
                   shape.tensor_parallel, shape.pipeline_parallel, kMaxShards);
  }
  return absl::OkStatus();
}

absl::Status Validate(const NamespaceSpec& spec) {
  if (spec.model.empty() || spec.model.size() > kMaxNameBytes) {
    return Invalid("model has {} bytes; it must have 1 to {}", spec.model.size(), kMaxNameBytes);
  }
  size_t bytes = 0;
  for (const auto& [tag, value] : TextFields(spec)) bytes += value.size();
  for (const auto& [name, value] : spec.extras) bytes += name.size() + value.size();
  if (bytes > kMaxDescriptorBytes) {
    return Invalid("description has {} bytes of text; the limit is {}, so pass a digest instead",
                   bytes, kMaxDescriptorBytes);
  }
  return Validate(spec.shape);
}

Digest DigestOf(const NamespaceSpec& spec) {
  FieldHasher hasher;
  hasher.Add("scheme", "kvtier-namespace-v1");
  for (const auto& [tag, value] : TextFields(spec)) hasher.Add(tag, value);
  hasher.Add("first_layer", spec.first_layer)
      .Add("layer_count", spec.layer_count)
      .Add("tokens_per_segment", spec.shape.tokens_per_segment.count())
      .Add("tensor_parallel", spec.shape.tensor_parallel)
      .Add("pipeline_parallel", spec.shape.pipeline_parallel);
  for (const Group& group : spec.shape.groups) {
    hasher.Add("rule", Index(group.rule))
        .Add("window_segments", group.window_segments)
        .Add("replicated", group.replicated ? 1 : 0);
  }
  for (const auto& [name, value] : spec.extras)
    hasher.Add("extra_name", name).Add("extra_value", value);
  return hasher.Finish();
}

}  // namespace kvtier
