#include "kvtier/namespace.h"

#include <utility>

#include "base/binary.h"
#include "base/enum_array.h"
#include "base/errors.h"
#include "base/limits.h"
#include "base/namespace_fields.h"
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

constexpr char kSummaryVersion = 1;
constexpr size_t kFieldDigestBytes = 4;

std::map<std::string, std::string_view> FieldsIn(std::string_view summary) {
  std::map<std::string, std::string_view> fields;
  summary.remove_prefix(1);
  for (uint8_t length = 0;
       ConsumeBinary(summary, length) && summary.size() >= length + kFieldDigestBytes;
       summary.remove_prefix(length + kFieldDigestBytes))
    fields.emplace(summary.substr(0, length), summary.substr(length, kFieldDigestBytes));
  return fields;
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

std::string SummarizeFields(const NamespaceSpec& spec) {
  constexpr size_t kMostNamedExtras = 32;
  constexpr size_t kLongestExtraName = 64;
  std::string summary(1, kSummaryVersion);
  const auto add = [&](std::string_view name, std::string_view value) {
    AppendBinary(summary, static_cast<uint8_t>(name.size()));
    summary.append(name).append(AsText(Sha256(value)).substr(0, kFieldDigestBytes));
  };
  for (const auto& [name, value] : TextFields(spec)) {
    if (!value.empty() && name != "model" && name != "tenant") add(name, value);
  }
  if (spec.first_layer != 0) add("first_layer", std::to_string(spec.first_layer));
  if (spec.layer_count != 0) add("layer_count", std::to_string(spec.layer_count));
  size_t named = 0;
  FieldHasher others;
  for (const auto& [name, value] : spec.extras) {
    if (named < kMostNamedExtras && name.size() <= kLongestExtraName) {
      ++named;
      add("extras." + name, value);
    } else {
      others.Add("extra_name", name).Add("extra_value", value);
    }
  }
  if (named < spec.extras.size()) add("extras", AsText(others.Finish()));
  return summary;
}

std::vector<std::string> DifferingFields(std::string_view one, std::string_view other) {
  std::vector<std::string> names;
  if (one.empty() || other.empty()) return names;
  auto of_one = FieldsIn(one);
  auto of_other = FieldsIn(other);
  for (const auto& [name, digest] : of_other) of_one.try_emplace(name);
  for (const auto& [name, digest] : of_one) {
    if (of_other[name] != digest) names.push_back(name);
  }
  return names;
}

std::vector<std::string> DifferingFields(const Shape& one, const Shape& other) {
  std::vector<std::string> names;
  if (one.tokens_per_segment != other.tokens_per_segment) names.emplace_back("tokens_per_segment");
  if (one.groups != other.groups) names.emplace_back("groups");
  if (one.tensor_parallel != other.tensor_parallel) names.emplace_back("tensor_parallel");
  if (one.pipeline_parallel != other.pipeline_parallel) names.emplace_back("pipeline_parallel");
  return names;
}

}  // namespace kvtier
