// The cost of a long lookup in a crowded daemon, against a call that does nothing.
#include <random>

#include "base/errors.h"
#include "base/runtime_dir.h"
#include "bench/harness/statistics.h"
#include "bench/harness/worker.h"
#include "bench/speed/speed.h"
#include "kvtier/v1/cache.pb.h"
#include "storage/extent.h"

namespace kvtier::bench {
namespace {

constexpr uint32_t kKeys = 1200;
// Chains grow in turns, as conversations do, so that none lies in one stretch of the heap.
constexpr uint32_t kKeysInATurn = 100;
// A million segments at the default prefix.
constexpr Bytes kPrefixPerSegment = KiB(1);

}  // namespace

absl::Status MeasureProbeSpeed(const TempDir& parent, const SpeedOptions& options,
                               SpeedReport& report) {
  std::vector<KeyChain> chains(options.prefix / kPrefixPerSegment / kKeys);
  for (size_t number = 0; number < chains.size(); ++number)
    chains[number] = NumberedChain(number, kKeys);
  const size_t segments = chains.size() * kKeys;
  KVTIER_ASSIGN_OR_RETURN(TempDir dir, TempDir::Create(parent.path()));
  KVTIER_ASSIGN_OR_RETURN(SharedMemory memory, SharedMemory::Create(kPageSize));
  OwnDaemon daemon{std::move(dir), std::move(memory)};
  const std::vector<std::string> flags = {
      "--ram",          SizeFlag(kPageSize * segments), "--ssd", "0", "--policy", "lru",
      "--max-segments", std::to_string(2 * segments)};
  KVTIER_RETURN_IF_ERROR(daemon.Restart(flags).status());
  for (uint32_t from = 0; from < kKeys; from += kKeysInATurn) {
    for (const KeySpan chain : chains)
      KVTIER_RETURN_IF_ERROR(daemon.Fill(chain.First(from + kKeysInATurn), kPageSize, from));
  }

  KVTIER_ASSIGN_OR_RETURN(const client::Channel channel,
                          client::Channel::Connect(SocketPath(daemon.dir / "run", kCacheSocket)));
  const std::unique_ptr<client::Stream> attachment =
      channel.Open("/kvtier.v1.Cache/Attach", Time::max());
  v1::AttachReply attached;
  if (!attachment->Write(v1::AttachRequest()) || !attachment->Read(attached))
    return attachment->Finish();
  // The cheapest call that succeeds: it cancels a transfer of no worker.
  v1::CancelRequest nothing;
  nothing.set_boot_id(attached.boot_id());
  nothing.set_transfer_id(1);
  const auto empty_call = [&] {
    v1::CancelReply reply;
    return channel.Call("/kvtier.v1.Cache/Cancel", nothing, reply, Time::max());
  };
  std::mt19937_64 random(1);
  std::vector<double> lookups;
  const auto probe = [&] {
    const ProbeResult result =
        daemon.worker->client.Probe(daemon.worker->space, chains[random() % chains.size()]);
    lookups.push_back(Seconds(result.timings[Phase::kLookup].value_or(Duration())));
    return result.hit.length == kKeys ? absl::OkStatus()
                                      : absl::InternalError("a stored chain is missing");
  };
  KVTIER_RETURN_IF_ERROR(report.Add(
      {.name = std::string(kProbe), .segment = kPageSize, .is_latency = true, .is_cost = true},
      [&] { return TimeEach(options.steps, 0.5, probe); },
      [&] { return TimeEach(options.steps, 0.5, empty_call); }));
  report.comparisons.back().note =
      fmt::format("the lookup itself took {:.3f} ms", Quantile(lookups, 0.5) * 1e3);
  return absl::OkStatus();
}

}  // namespace kvtier::bench
