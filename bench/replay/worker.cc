#include "bench/replay/worker.h"

#include <algorithm>
#include <numeric>

#include "base/errors.h"
#include "bench/harness/payload.h"

namespace kvtier::bench {
namespace {

// For all workers together. A longer request goes through in several calls.
constexpr Bytes kMostRegionBytes = GiB(1);
constexpr std::chrono::minutes kTimeout{1};

Layout SplitLayout(Bytes segment, uint32_t blocks) {
  Layout layout{.block_count = blocks};
  Bytes offset;
  for (const Bytes part : {segment / 2, segment - segment / 2}) {
    if (part > Bytes(0))
      layout.planes.push_back({.offset = offset, .block_stride = part, .run = part});
    offset += part * blocks;
  }
  return layout;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ReplayWorker>> ReplayWorker::Attach(const ReplayOptions& options,
                                                                   size_t longest_request) {
  std::unique_ptr<ReplayWorker> worker(new ReplayWorker(options));
  KVTIER_RETURN_IF_ERROR(worker->client_.CheckDaemon());
  KVTIER_ASSIGN_OR_RETURN(
      worker->space_, worker->client_.Open(
                          {.model = "replay",
                           .engine = "kvtier-bench",
                           .extras = {{"bytes_per_token", std::to_string(options.bytes_per_token)}},
                           .shape = {.tokens_per_segment = Tokens(options.block_tokens)}}));
  const Bytes segment = options.segment_size();
  worker->blocks_.resize(
      std::max<size_t>(std::min(longest_request, kMostRegionBytes / options.workers / segment), 1));
  std::iota(worker->blocks_.begin(), worker->blocks_.end(), 0);
  worker->layout_ = SplitLayout(segment, worker->blocks_.size());
  KVTIER_ASSIGN_OR_RETURN(worker->memory_, SharedMemory::Create(segment * worker->blocks_.size()));
  KVTIER_ASSIGN_OR_RETURN(worker->region_,
                          worker->client_.Register({worker->memory_.buffer()}, worker->layout_));
  return worker;
}

absl::Status ReplayWorker::Serve(const TraceRequest& request, ReplayReport& report) {
  const KeyChain chain = KeysOf(request);
  const KeySpan keys = chain;
  const Tokens tail = TailOf(request, Tokens(options_.block_tokens));
  KVTIER_ASSIGN_OR_RETURN(const uint32_t restored, Restore(keys, tail, report));
  if (request.output > Tokens(0) && keys.size() > 0) {
    KVTIER_RETURN_IF_ERROR(client_.Report(
        space_, {.output_tokens = request.output, .last_key = std::string(keys[keys.size() - 1])},
        kTimeout));
  }
  return Publish(keys, restored);
}

absl::StatusOr<uint32_t> ReplayWorker::Restore(KeySpan keys, Tokens tail, ReplayReport& report) {
  Lease lease = client_.Acquire(
      space_, keys, {.lease_time = std::chrono::minutes(10), .timeout = kTimeout, .tail = tail});
  KVTIER_RETURN_IF_ERROR(lease.status());
  uint32_t restored = 0;
  for (LoadResult result; restored < lease.length() && result.shortfall == Shortfall::kNone;
       restored = result.valid_length) {
    const std::vector<Placement> placements = Place(restored, lease.length());
    // Or bytes left from an earlier request could pass for a load that never happened.
    for (const Placement& placement : placements) {
      for (size_t plane = 0; plane < layout_.planes.size(); ++plane)
        std::ranges::fill(BytesOf(placement, plane), std::byte{0});
    }
    const PendingLoad load = client_.Load(lease, placements, {.timeout = kTimeout});
    result = load.Wait();
    load.BlocksAreFree(Duration::max());
    KVTIER_RETURN_IF_ERROR(result.status);
    for (const Placement& placement : std::span(placements).first(result.valid_length - restored)) {
      bool right = true;
      for (size_t plane = 0; plane < layout_.planes.size(); ++plane)
        right = right && IsPayload(keys[placement.position], plane, BytesOf(placement, plane));
      report.wrong_segments += right ? 0 : 1;
      report.compared += options_.segment_size();
    }
  }
  report.hits.Add(lease.hit(), restored, Tokens(options_.block_tokens));
  lease.Release();  // Now, so that the next eviction does not depend on a background thread.
  return restored;
}

absl::Status ReplayWorker::Publish(KeySpan keys, uint32_t from) {
  while (from < keys.size()) {
    const std::vector<Placement> placements = Place(from, keys.size());
    for (const Placement& placement : placements) {
      for (size_t plane = 0; plane < layout_.planes.size(); ++plane)
        FillPayload(keys[placement.position], plane, BytesOf(placement, plane));
    }
    const PublishResult result =
        client_.Publish(space_, keys, placements, {.timeout = kTimeout}).Wait();
    KVTIER_RETURN_IF_ERROR(result.status);
    if (result.Count(Outcome::kAbandoned) > 0)
      return absl::DeadlineExceededError("a publish ran out of time");
    if (result.Count(Outcome::kNoRoom) + result.Count(Outcome::kDeclined) > 0) break;
    from += placements.size();
  }
  return absl::OkStatus();
}

std::vector<Placement> ReplayWorker::Place(uint32_t from, uint32_t to) {
  std::vector<Placement> placements;
  for (size_t i = 0; i < blocks_.size() && from + i < to; ++i) {
    std::swap(blocks_[i], blocks_[i + random_() % (blocks_.size() - i)]);
    placements.push_back({.position = static_cast<uint32_t>(from + i),
                          .region = region_,
                          .footprint = {.blocks = {blocks_[i]}}});
  }
  return placements;
}

std::span<std::byte> ReplayWorker::BytesOf(const Placement& placement, size_t plane) const {
  const Plane& where = layout_.planes[plane];
  return memory_.bytes().subspan(
      (where.offset + where.block_stride * placement.footprint.blocks.front()).count(),
      where.run.count());
}

}  // namespace kvtier::bench
