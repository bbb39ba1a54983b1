#include "bench/gpu/engine.h"

#include "base/errors.h"
#include "base/posix.h"
#include "bench/harness/payload.h"

namespace kvtier::bench {

Engine::Engine(const std::string& runtime_dir)
    : name_(fmt::format("bench-{:016x}", RandomId())),
      worker_({.runtime_dir = runtime_dir, .worker_name = name_}) {}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(const std::string& runtime_dir,
                                                       const gpu::Device& device,
                                                       Allocation allocation, Bytes size,
                                                       Bytes piece, size_t count) {
  std::unique_ptr<Engine> engine(new Engine(runtime_dir));
  KVTIER_RETURN_IF_ERROR(engine->worker_.Open(fmt::format("bench-{}", piece.count()), Tokens(256)));
  while (engine->caches_.size() < count) {
    KVTIER_ASSIGN_OR_RETURN(
        engine->caches_.emplace_back(),
        PagedCache::Create(engine->worker_.client, device, allocation, size, piece));
  }
  return engine;
}

PendingPublish Engine::StartPublish(const Prompt& prompt, const PagedCache& from,
                                    Duration timeout) {
  return worker_.client.Publish(worker_.space, KeysOf(prompt), from.placements(),
                                from.Options(timeout));
}

PendingLoad Engine::StartLoad(const Lease& lease, const PagedCache& into, Duration timeout,
                              bool by_layer) {
  return worker_.client.Load(lease, into.placements(), into.Options(timeout, by_layer));
}

absl::Status Engine::Publish(const Prompt& prompt) {
  return worker_.Publish(KeysOf(prompt), cache().placements(), cache().stream());
}

absl::Status Engine::Load(const Prompt& prompt, Tier tier, bool by_layer) {
  return worker_.Load(KeysOf(prompt), tier, cache().placements(),
                      cache().Options(kAmpleTime, by_layer));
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
  KVTIER_RETURN_IF_ERROR(CheckComplete(
      worker_.client.Restore(lease, targets, {.timeout = kAmpleTime}), lease.length()));
  for (const Target& target : targets) {
    if (!IsPayload(prompt.content, target.position, target.bytes))
      return Error(Code::kDataLoss, "segment {} has wrong bytes in the daemon", target.position);
  }
  return targets.size();
}

}  // namespace kvtier::bench
