#include "bench/speed/worker.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <thread>

#include "base/errors.h"
#include "bench/harness/trace.h"

namespace kvtier::bench {
namespace {

constexpr std::chrono::minutes kTimeout{5};
constexpr std::chrono::seconds kMostWarmUp{30};

}  // namespace

SpeedWorker::SpeedWorker(std::string runtime_dir, std::vector<Buffer> buffers, Layout layout,
                         size_t blocks_per_segment)
    : runtime_dir_(std::move(runtime_dir)),
      buffers_(std::move(buffers)),
      layout_(std::move(layout)) {
  std::vector<uint32_t> blocks(layout_.block_count);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), std::minstd_rand());
  for (auto first = blocks.begin(); first != blocks.end(); first += blocks_per_segment) {
    placements_.push_back({.position = static_cast<uint32_t>(placements_.size()),
                           .footprint = {.blocks = {first, first + blocks_per_segment}}});
  }
}

absl::Status SpeedWorker::Restart(Bytes ram, std::vector<std::string> flags) {
  client_.reset();
  daemon_.reset();
  flags.insert(flags.end(), {"--ram", SizeFlag(ram), "--policy", "lru"});
  KVTIER_ASSIGN_OR_RETURN(daemon_, DaemonProcess::Start(runtime_dir_, flags));
  client_.emplace(ClientOptions{.runtime_dir = runtime_dir_});
  KVTIER_ASSIGN_OR_RETURN(
      space_, client_->Open({.model = "speed", .shape = {.tokens_per_segment = Tokens(256)}}));
  KVTIER_ASSIGN_OR_RETURN(const Region region, client_->Register(buffers_, layout_));
  for (Placement& placement : placements_) placement.region = region;
  for (const Time deadline = Clock::now() + kMostWarmUp; Clock::now() < deadline;
       std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
    KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply status, daemon_->admin.Status());
    if (status.arena_touched_bytes() == ram.count()) break;
  }
  return absl::OkStatus();
}

void SpeedWorker::UseFreshKeys() {
  keys_ = KeysOf({.ids = std::vector<uint64_t>(placements_.size(), ++chains_)});
}

absl::Status SpeedWorker::Store() {
  const PublishResult result =
      client_->Publish(space_, keys_, placements_, {.timeout = kTimeout}).Wait();
  return !result.status.ok() || result.Count(Outcome::kStored) == placements_.size()
             ? result.status
             : absl::InternalError("a publish was refused");
}

absl::Status SpeedWorker::Load(KeySpan keys, Tier tier, const TransferOptions& options) {
  const Lease lease = client_->Acquire(space_, keys);
  KVTIER_RETURN_IF_ERROR(lease.status());
  if (lease.hit().PositionsIn(tier) != keys.size())
    return Error(Code::kInternal, "the prefix is not all in {}", Name(tier));
  const auto head = std::span(placements_).first(keys.size());
  const LoadResult result = client_->Load(lease, {head.begin(), head.end()}, options).Wait();
  return result.shortfall == Shortfall::kNone
             ? result.status
             : Error(Code::kInternal, "a load ended short: {}", Name(result.shortfall));
}

absl::StatusOr<Sample> SpeedWorker::Publish() {
  absl::StatusOr<Sample> sample = TimeIt(&daemon_->process, [&] { return Store(); });
  KVTIER_RETURN_IF_ERROR(daemon_->admin.Flush().status());
  return sample;
}

absl::StatusOr<Sample> SpeedWorker::Restore(Tier tier, const TransferOptions& options) {
  return TimeIt(&daemon_->process, [&] { return Load(keys_, tier, options); });
}

}  // namespace kvtier::bench
