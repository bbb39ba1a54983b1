#include "bench/gate/geometry.h"

#include <algorithm>

namespace kvtier::bench::gate {
namespace {

constexpr Bytes kBfloat16{2};
constexpr Bytes kFloat32{4};

// Each layer has a tensor of keys and one of values.
LayerGroup Attention(uint32_t layers, uint64_t heads, uint64_t head_size, uint64_t window = 0) {
  return {.rule = window == 0 ? HitRule::kEverySegment : HitRule::kTrailingWindow,
          .tensors = 2 * layers,
          .size = kBfloat16 * (heads * head_size),
          .window = Tokens(window)};
}

LayerGroup Latent(uint32_t layers, uint64_t rank, uint64_t rope_size) {
  return {.tensors = layers, .size = kBfloat16 * (rank + rope_size), .replicated = true};
}

// A matrix for each head, and the convolution's last three inputs for queries, keys and values.
LayerGroup GatedDeltaNet(uint32_t layers, uint64_t key_heads, uint64_t value_heads,
                         uint64_t head_size) {
  return {.rule = HitRule::kSnapshot,
          .tensors = layers,
          .size = kFloat32 * (value_heads * head_size * head_size) +
                  kBfloat16 * (3 * (2 * key_heads + value_heads) * head_size)};
}

}  // namespace

Group LayerGroup::ToGroup(Tokens per_segment) const {
  return {rule, static_cast<uint32_t>(RoundUp(window, per_segment) / per_segment), replicated};
}

Bytes LayerGroup::RunSize(Tokens per_segment) const {
  return rule == HitRule::kSnapshot ? size : size * per_segment.count();
}

uint32_t LayerGroup::FirstNeeded(uint32_t length, Tokens per_segment) const {
  if (rule == HitRule::kEverySegment) return 0;
  return length - std::min(length, std::max(ToGroup(per_segment).window_segments, 1U));
}

std::vector<uint32_t> LayerGroup::KeptPositions(const Prompt& prompt, Tokens per_segment) const {
  std::vector<uint32_t> positions;
  Tokens end;
  for (const Piece& piece : prompt) {
    end += piece.tokens;
    const auto length = static_cast<uint32_t>(end / per_segment);
    const uint32_t next = positions.empty() ? 0 : positions.back() + 1;
    for (uint32_t at = std::max(next, FirstNeeded(length, per_segment)); at < length; ++at)
      positions.push_back(at);
  }
  return positions;
}

std::span<const Geometry> Geometries() {
  static const std::vector<Geometry> kGeometries = {
      {"qwen2.5-0.5b", "dense", {Attention(24, 2, 64)}},
      {"llama-3.1-8b", "dense", {Attention(32, 8, 128)}},
      {"deepseek-v2-lite", "MLA", {Latent(27, 512, 64)}},
      {"deepseek-v3", "MLA", {Latent(61, 512, 64)}},
      {"gemma-3-1b", "sliding window", {Attention(4, 1, 256), Attention(22, 1, 256, 512)}},
      {"gpt-oss-120b", "sliding window", {Attention(18, 8, 64), Attention(18, 8, 64, 128)}},
      {"qwen3.5-0.8b", "recurrent", {Attention(6, 2, 256), GatedDeltaNet(18, 16, 16, 128)}},
      {"qwen3-next-80b", "recurrent", {Attention(12, 2, 256), GatedDeltaNet(36, 16, 32, 128)}},
  };
  return kGeometries;
}

const Geometry* FindGeometry(std::string_view model) {
  const std::span<const Geometry> all = Geometries();
  const auto found = std::find_if(all.begin(), all.end(),
                                  [&](const Geometry& each) { return each.model == model; });
  return found == all.end() ? nullptr : &*found;
}

}  // namespace kvtier::bench::gate
