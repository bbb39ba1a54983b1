#include "proto/convert.h"

#include <algorithm>

namespace kvtier {
namespace {

// The protocol numbers these enums from 1, after an unspecified value.
static_assert(v1::TIER_SSD == static_cast<int>(Tier::kSsd) + 1);
static_assert(v1::OUTCOME_DECLINED == static_cast<int>(Outcome::kDeclined) + 1);
static_assert(v1::DECLINE_QUEUE_TOO_LONG == static_cast<int>(Decline::kQueueTooLong));
static_assert(v1::SHORTFALL_DEVICE_ERROR == static_cast<int>(Shortfall::kDeviceError));
static_assert(v1::HIT_RULE_SNAPSHOT == static_cast<int>(HitRule::kSnapshot));

struct TimingField {
  Phase phase;
  bool (v1::Timings::*has)() const;
  double (v1::Timings::*get)() const;
  void (v1::Timings::*set)(double);
};

#define KVTIER_TIMING(phase, field)                                                         \
  TimingField {                                                                             \
    Phase::phase, &v1::Timings::has_##field, &v1::Timings::field, &v1::Timings::set_##field \
  }
constexpr std::array kTimingFields = {
    KVTIER_TIMING(kLookup, lookup_seconds), KVTIER_TIMING(kQueue, queue_seconds),
    KVTIER_TIMING(kRead, read_seconds),     KVTIER_TIMING(kVerify, verify_seconds),
    KVTIER_TIMING(kImport, import_seconds), KVTIER_TIMING(kExport, export_seconds),
    KVTIER_TIMING(kDecode, decode_seconds)};
#undef KVTIER_TIMING

}  // namespace

void ToProto(const NamespaceSpec& spec, v1::OpenNamespaceRequest& out) {
  v1::NamespaceDescriptor& text = *out.mutable_description();
  text.set_model(spec.model);
  text.set_engine(spec.engine);
  text.set_engine_format(spec.engine_format);
  text.set_weights(spec.weights);
  text.set_quantization(spec.quantization);
  text.set_key_dtype(spec.key_dtype);
  text.set_value_dtype(spec.value_dtype);
  text.set_rope(spec.rope);
  text.set_layout(spec.layout);
  text.set_tokens_per_segment(spec.shape.tokens_per_segment.count());
  text.set_first_layer(spec.first_layer);
  text.set_layer_count(spec.layer_count);
  text.set_hash_scheme(spec.hash_scheme);
  text.set_tenant(spec.tenant);
  for (const auto& [name, value] : spec.extras) (*text.mutable_extras())[name] = value;
  for (const Group& group : spec.shape.groups) {
    v1::Group& added = *out.add_groups();
    added.set_rule(static_cast<v1::HitRule>(group.rule));
    added.set_window_segments(group.window_segments);
    added.set_replicated(group.replicated);
  }
  out.mutable_shards()->set_tensor_parallel(spec.shape.tensor_parallel);
  out.mutable_shards()->set_pipeline_parallel(spec.shape.pipeline_parallel);
}

NamespaceSpec FromProto(const v1::OpenNamespaceRequest& request) {
  const v1::NamespaceDescriptor& text = request.description();
  NamespaceSpec spec{.model = text.model(),
                     .engine = text.engine(),
                     .engine_format = text.engine_format(),
                     .weights = text.weights(),
                     .quantization = text.quantization(),
                     .key_dtype = text.key_dtype(),
                     .value_dtype = text.value_dtype(),
                     .rope = text.rope(),
                     .layout = text.layout(),
                     .first_layer = text.first_layer(),
                     .layer_count = text.layer_count(),
                     .hash_scheme = text.hash_scheme(),
                     .tenant = text.tenant()};
  for (const auto& extra : text.extras()) spec.extras.emplace(extra.first, extra.second);
  spec.shape.tokens_per_segment = Tokens(text.tokens_per_segment());
  spec.shape.tensor_parallel = std::max(request.shards().tensor_parallel(), 1U);
  spec.shape.pipeline_parallel = std::max(request.shards().pipeline_parallel(), 1U);
  if (request.groups_size() > 0) spec.shape.groups.clear();
  for (const v1::Group& group : request.groups()) {
    // Saturating keeps an unknown rule unknown.
    const auto rule = static_cast<HitRule>(std::min<uint32_t>(group.rule(), UINT8_MAX));
    spec.shape.groups.push_back({rule, group.window_segments(), group.replicated()});
  }
  return spec;
}

void ToProto(const Layout& layout, v1::Layout& out) {
  out.set_block_count(layout.block_count);
  for (const Plane& plane : layout.planes) {
    v1::Plane& added = *out.add_planes();
    added.set_buffer(plane.buffer);
    added.set_offset_bytes(plane.offset.count());
    added.set_block_stride_bytes(plane.block_stride.count());
    added.set_run_bytes(plane.run.count());
    for (const Stride& repeat : plane.repeats) {
      v1::Stride& stride = *added.add_repeats();
      stride.set_count(repeat.count);
      stride.set_stride_bytes(repeat.stride.count());
    }
  }
}

Layout FromProto(const v1::Layout& layout) {
  Layout out{.block_count = layout.block_count()};
  for (const v1::Plane& plane : layout.planes()) {
    Plane& added =
        out.planes.emplace_back(Plane{plane.buffer(), Bytes(plane.offset_bytes()),
                                      Bytes(plane.block_stride_bytes()), Bytes(plane.run_bytes())});
    for (const v1::Stride& repeat : plane.repeats()) {
      added.repeats.push_back({repeat.count(), Bytes(repeat.stride_bytes())});
    }
  }
  return out;
}

void ToProto(const Footprint& footprint, v1::Placement& out) {
  out.mutable_blocks()->Assign(footprint.blocks.begin(), footprint.blocks.end());
  for (const Range& range : footprint.ranges) {
    v1::Range& added = *out.add_ranges();
    added.set_buffer(range.buffer);
    added.set_offset_bytes(range.offset.count());
    added.set_size_bytes(range.size.count());
  }
}

Footprint FromProto(const v1::Placement& placement) {
  Footprint out{.blocks = {placement.blocks().begin(), placement.blocks().end()}};
  for (const v1::Range& range : placement.ranges()) {
    out.ranges.push_back({range.buffer(), Bytes(range.offset_bytes()), Bytes(range.size_bytes())});
  }
  return out;
}

void ToProto(const Hit& hit, v1::Hit& out) {
  out.set_length(hit.length);
  for (const TierRun& run : hit.tiers) {
    v1::TierRun& added = *out.add_tiers();
    added.set_tier(static_cast<v1::Tier>(static_cast<int>(run.tier) + 1));
    added.set_positions(run.positions);
  }
}

Hit FromProto(const v1::Hit& hit) {
  Hit out{.length = hit.length()};
  for (const v1::TierRun& run : hit.tiers()) {
    out.tiers.push_back({static_cast<Tier>(run.tier() - 1), run.positions()});
  }
  return out;
}

void ToProto(const Miss& miss, v1::Miss& out) {
  static_assert(v1::MissReason_ARRAYSIZE == kMissReasonCount);
  out.set_reason(static_cast<v1::MissReason>(miss.reason));
  if (miss.ago) out.set_seconds_ago(Seconds(*miss.ago));
  for (const std::string& field : miss.differing_fields) out.add_differing_fields(field);
}

Miss FromProto(const v1::Miss& miss) {
  return {static_cast<MissReason>(miss.reason()),
          miss.has_seconds_ago() ? std::optional(FromSeconds(miss.seconds_ago())) : std::nullopt,
          {miss.differing_fields().begin(), miss.differing_fields().end()}};
}

void ToProto(const Timings& timings, v1::Timings& out) {
  for (const TimingField& field : kTimingFields) {
    if (const auto time = timings[field.phase]) (out.*field.set)(Seconds(*time));
  }
}

Timings FromProto(const v1::Timings& timings) {
  Timings out;
  for (const TimingField& field : kTimingFields) {
    if (!(timings.*field.has)()) continue;
    const std::chrono::duration<double> time((timings.*field.get)());
    out.Add(field.phase, std::chrono::round<Duration>(time));
  }
  return out;
}

v1::Outcome ToProto(Outcome outcome) {
  return static_cast<v1::Outcome>(static_cast<int>(outcome) + 1);
}
Outcome FromProto(v1::Outcome outcome) { return static_cast<Outcome>(outcome - 1); }

v1::Shortfall ToProto(Shortfall shortfall) { return static_cast<v1::Shortfall>(shortfall); }
Shortfall FromProto(v1::Shortfall shortfall) { return static_cast<Shortfall>(shortfall); }

}  // namespace kvtier
