#include "bench/gpu/engine.h"

#include "base/errors.h"
#include "base/posix.h"
#include "bench/harness/payload.h"
#include "bench/harness/trace.h"

namespace kvtier::bench {

absl::Status CheckComplete(const LoadResult& result, size_t length) {
  KVTIER_RETURN_IF_ERROR(Within("a load failed", result.status));
  return result.valid_length == length
             ? absl::OkStatus()
             : Error(Code::kInternal, "a load ended after {} of {} segments: {}",
                     result.valid_length, length, Name(result.shortfall));
}

Engine::Engine(const std::string& runtime_dir)
    : name_(fmt::format("bench-{:016x}", RandomId())),
      client_({.runtime_dir = runtime_dir, .worker_name = name_}) {}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(const std::string& runtime_dir,
                                                       const gpu::Device& device,
                                                       Allocation allocation, Bytes size,
                                                       Bytes piece, size_t count) {
  std::unique_ptr<Engine> engine(new Engine(runtime_dir));
  KVTIER_RETURN_IF_ERROR(engine->client_.CheckDaemon(kAmpleTime));
  KVTIER_ASSIGN_OR_RETURN(engine->space_,
                          engine->client_.Open({.model = fmt::format("bench-{}", piece.count()),
                                                .shape = {.tokens_per_segment = Tokens(256)}}));
  while (engine->caches_.size() < count) {
    KVTIER_ASSIGN_OR_RETURN(engine->caches_.emplace_back(),
                            PagedCache::Create(engine->client_, device, allocation, size, piece));
  }
  return engine;
}

KeyChain Engine::KeysOf(const Prompt& prompt) const {
  return bench::KeysOf({.ids = std::vector<uint64_t>(cache().length(), prompt.number)});
}

Lease Engine::Acquire(const Prompt& prompt) {
  return client_.Acquire(space_, KeysOf(prompt), {.lease_time = kAmpleTime, .timeout = kAmpleTime});
}

PendingPublish Engine::StartPublish(const Prompt& prompt, const PagedCache& from,
                                    Duration timeout) {
  return client_.Publish(space_, KeysOf(prompt), from.placements(),
                         {.timeout = timeout, .stream = from.stream()});
}

PendingLoad Engine::StartLoad(const Lease& lease, const PagedCache& into, Duration timeout,
                              bool by_layer) {
  return client_.Load(
      lease, into.placements(),
      {.timeout = timeout, .stream = into.stream(), .layers = by_layer ? into.layers() : 0});
}

absl::Status Engine::Publish(const Prompt& prompt) {
  const PublishResult result = StartPublish(prompt, cache(), kAmpleTime).Wait();
  KVTIER_RETURN_IF_ERROR(Within("a publish failed", result.status));
  return result.Count(Outcome::kStored) == cache().length()
             ? absl::OkStatus()
             : Error(Code::kInternal, "a publish stored {} of {} segments",
                     result.Count(Outcome::kStored), cache().length());
}

absl::Status Engine::Load(const Prompt& prompt, Tier tier, bool by_layer) {
  const Lease lease = Acquire(prompt);
  KVTIER_RETURN_IF_ERROR(lease.status());
  if (lease.hit().PositionsIn(tier) != cache().length()) {
    return Error(Code::kNotFound, "the {} tier has {} of {} segments", Name(tier),
                 lease.hit().PositionsIn(tier), cache().length());
  }
  return CheckComplete(StartLoad(lease, cache(), kAmpleTime, by_layer).Wait(), cache().length());
}

absl::Status Engine::Store(const Prompt& prompt) {
  KVTIER_RETURN_IF_ERROR(cache().Fill(prompt.content));
  return Publish(prompt);
}

absl::Status Engine::Restore(const Prompt& prompt, Tier tier) {
  KVTIER_RETURN_IF_ERROR(cache().Fill("stale"));
  KVTIER_RETURN_IF_ERROR(Load(prompt, tier));
  return cache().Check(prompt.content, cache().length());
}

absl::StatusOr<size_t> Engine::CheckStored(const Prompt& prompt) {
  const Lease lease = Acquire(prompt);
  KVTIER_RETURN_IF_ERROR(lease.status());
  if (!lease.is_hit()) return 0;
  const size_t segment = cache().segment().count();
  std::vector<std::byte> bytes(lease.length() * segment);
  std::vector<Target> targets;
  for (uint32_t position = 0; position < lease.length(); ++position)
    targets.push_back({position, 0, std::span(bytes).subspan(position * segment, segment)});
  KVTIER_RETURN_IF_ERROR(
      CheckComplete(client_.Restore(lease, targets, {.timeout = kAmpleTime}), lease.length()));
  for (const Target& target : targets) {
    if (!IsPayload(prompt.content, target.position, target.bytes))
      return Error(Code::kDataLoss, "segment {} has wrong bytes in the daemon", target.position);
  }
  return targets.size();
}

}  // namespace kvtier::bench
