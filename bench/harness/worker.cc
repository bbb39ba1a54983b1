#include "bench/harness/worker.h"

#include "base/errors.h"
#include "bench/harness/trace.h"

namespace kvtier::bench {

KeyChain NumberedChain(uint64_t number, size_t length) {
  return KeysOf({.ids = std::vector(length, number)});
}

absl::Status CheckComplete(const LoadResult& result, size_t length) {
  KVTIER_RETURN_IF_ERROR(Within("a load failed", result.status));
  if (result.valid_length == length) return absl::OkStatus();
  return Error(Code::kInternal, "a load ended after {} of {} segments: {}", result.valid_length,
               length, Name(result.shortfall));
}

absl::Status Worker::Open(const std::string& model, Tokens per_segment) {
  KVTIER_RETURN_IF_ERROR(client.CheckDaemon(kAmpleTime));
  KVTIER_ASSIGN_OR_RETURN(space, client.Open({.model = model, .shape = {per_segment}}));
  return absl::OkStatus();
}

Lease Worker::Acquire(KeySpan keys) {
  return client.Acquire(space, keys, {.lease_time = kAmpleTime, .timeout = kAmpleTime});
}

absl::Status Worker::Publish(KeySpan keys, std::vector<Placement> from, void* stream) {
  const PublishResult result =
      client.Publish(space, keys, std::move(from), {.timeout = kAmpleTime, .stream = stream})
          .Wait();
  KVTIER_RETURN_IF_ERROR(Within("a publish failed", result.status));
  const size_t stored = result.Count(Outcome::kStored);
  if (stored == keys.size()) return absl::OkStatus();
  return Error(Code::kInternal, "a publish stored {} of {} segments", stored, keys.size());
}

absl::Status Worker::Load(KeySpan keys, Tier tier, std::vector<Placement> into,
                          const TransferOptions& options) {
  const Lease lease = Acquire(keys);
  KVTIER_RETURN_IF_ERROR(lease.status());
  if (const uint32_t found = lease.hit().PositionsIn(tier); found != keys.size())
    return Error(Code::kNotFound, "the {} tier has {} of {} segments", Name(tier), found,
                 keys.size());
  return CheckComplete(client.Load(lease, std::move(into), options).Wait(), keys.size());
}

absl::StatusOr<Duration> OwnDaemon::Restart(std::vector<std::string> flags) {
  worker.reset();
  running.reset();
  flags.insert(flags.end(), {"--ssd-dir", dir / "ssd"});
  const Time start = Clock::now();
  KVTIER_ASSIGN_OR_RETURN(running, DaemonProcess::Start(dir / "run", flags));
  const Duration time = Clock::now() - start;
  worker.emplace(ClientOptions{.runtime_dir = dir / "run"});
  KVTIER_RETURN_IF_ERROR(worker->Open("bench", per_segment));
  KVTIER_ASSIGN_OR_RETURN(region, worker->client.Register({memory.buffer()}, layout));
  return time;
}

absl::Status OwnDaemon::Fill(KeySpan keys, Bytes segment, uint32_t first) {
  KVTIER_RETURN_IF_ERROR(CheckInterrupt());
  std::vector<Placement> placements;
  for (uint32_t position = first; position < keys.size(); ++position)
    placements.push_back({position, 0, region, {.ranges = {{.size = segment}}}});
  return worker->client.Publish(worker->space, keys, std::move(placements)).Wait().status;
}

}  // namespace kvtier::bench
