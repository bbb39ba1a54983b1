// The calls that move no payload.
#include "base/errors.h"
#include "base/limits.h"
#include "base/namespace_fields.h"
#include "base/sha256.h"
#include "base/text.h"
#include "daemon/rpc/calls.h"
#include "proto/convert.h"

namespace kvtier::daemon {
namespace {

absl::Status CheckLength(std::string_view field, const std::string& value) {
  if (value.size() <= kMaxNameBytes) return absl::OkStatus();
  return Invalid("{} has {} bytes; the limit is {}", field, value.size(), kMaxNameBytes);
}

void RecordLookup(Driver& driver, Time start, v1::Timings& timings) {
  const Duration time = Clock::now() - start;
  driver.meter().RecordPhase(Phase::kLookup, time);
  timings.set_lookup_seconds(Seconds(time));
}

LoaderPools PoolsOf(const Gpus& gpus, const Worker& worker,
                    const google::protobuf::RepeatedPtrField<std::string>& devices) {
  LoaderPools pools;
  if (gpus.pools().empty()) return pools;
  for (const std::string& device : devices) pools.push_back(SiteOf(gpus.FindPort(device)).pool);
  if (pools.empty()) pools.push_back(SiteOf(worker.regions.OnlyPort()).pool);
  return pools;
}

// A scheduler has no regions of its own, but names the GPUs that will load the hit.
std::optional<NumaIndex> NumaNodeOf(
    const Driver& driver, const Worker& worker,
    const google::protobuf::RepeatedPtrField<std::string>& devices) {
  if (driver.arena().nodes().size() == 1) return std::nullopt;
  if (devices.empty()) return worker.regions.OnlyNumaNode();
  std::set<std::optional<NumaIndex>> nodes;
  for (const std::string& device : devices)
    nodes.insert(SiteOf(driver.gpus().FindPort(device)).numa_node);
  return nodes.size() == 1 ? *nodes.begin() : std::nullopt;
}

void DescribeLimits(const Driver& driver, v1::Limits& limits) {
  limits.set_max_key_bytes(kMaxKeyBytes);
  limits.set_max_keys_per_call(kMaxKeysPerCall);
  limits.set_max_message_bytes(kMaxMessageBytes.count());
  limits.set_max_segment_bytes(std::min(kMaxSegmentBytes, driver.arena().size()).count());
  limits.set_max_regions_per_worker(kMaxRegionsPerWorker);
  limits.set_max_leases_per_worker(kMaxLeasesPerWorker);
  limits.set_max_transfers_per_worker(kMaxTransfersPerWorker);
  limits.set_max_queued_bytes_per_worker(kMaxQueuedBytesPerWorker.count());
  limits.set_max_note_bytes(driver.keeps_notes() ? kMaxNoteBytes : 0);
}

}  // namespace

absl::Status ServeAttach(const Call& call, bool arena_view, Reader<v1::AttachRequest> read,
                         Writer<v1::AttachReply> write) {
  Driver& driver = call.driver;
  v1::AttachRequest request;
  if (!read(request)) return Invalid("the stream ended before its first message");
  KVTIER_RETURN_IF_ERROR(CheckLength("worker_name", request.worker_name()));
  KVTIER_ASSIGN_OR_RETURN(const std::shared_ptr<Worker> worker,
                          driver.Attach(request.worker_name(), call.peer()));
  const WorkerStreams::Entry stream(worker->streams, call.interrupt);
  const std::string name = Quoted(request.worker_name());
  Log(Level::kInfo, "worker {} attached", name);

  v1::AttachReply reply;
  reply.set_worker_token(worker->token);
  reply.set_boot_id(driver.boot_id());
  reply.set_arena_view(arena_view);
  DescribeLimits(driver, *reply.mutable_limits());
  reply.set_smallest_direct_piece_bytes(driver.gpus().smallest_direct_piece().count());
  if (write(reply)) {
    while (read(request)) {
    }
  }
  driver.Detach(*worker);
  Log(Level::kInfo, "worker {} detached", name);
  return absl::OkStatus();
}

absl::Status Serve(Driver& driver, const v1::OpenNamespaceRequest& request,
                   v1::OpenNamespaceReply& reply) {
  KVTIER_ASSIGN_OR_RETURN(const auto worker, driver.FindWorker(request.worker_token()));
  const NamespaceSpec spec = FromProto(request);
  KVTIER_RETURN_IF_ERROR(Validate(spec));
  NamespaceRecord record{.digest = DigestOf(spec),
                         .model = spec.model,
                         .shape = spec.shape,
                         .tenant = spec.tenant,
                         .fields = SummarizeFields(spec)};
  KVTIER_RETURN_IF_ERROR(driver.OpenNamespace(*worker, record,
                                              request.has_expected_generation()
                                                  ? std::optional(request.expected_generation())
                                                  : std::nullopt));
  Log(Level::kDebug, "a worker opened a namespace of model {}", Quoted(spec.model));
  reply.set_namespace_id(std::string(AsText(record.digest)));
  reply.set_generation(InvalidationsIn(record.generation));
  return absl::OkStatus();
}

absl::Status Serve(Driver& driver, const v1::CloseNamespaceRequest& request,
                   v1::CloseNamespaceReply& /*reply*/) {
  KVTIER_ASSIGN_OR_RETURN(const auto worker, driver.FindWorker(request.worker_token()));
  KVTIER_ASSIGN_OR_RETURN(const Digest space, NamespaceIdOf(request.namespace_id()));
  return driver.RunFor(*worker, [&](Cache& cache) {
    cache.CloseNamespace(worker->id, space);
    return absl::OkStatus();
  });
}

absl::Status Serve(Driver& driver, const v1::ProbeRequest& request, v1::ProbeReply& reply) {
  const Time start = Clock::now();
  KVTIER_ASSIGN_OR_RETURN(const auto worker, driver.FindWorker(request.worker_token()));
  KVTIER_ASSIGN_OR_RETURN(const ChainRef chain, ChainOf(request.chain()));
  const LoaderPools pools = PoolsOf(driver.gpus(), *worker, request.devices());
  KVTIER_RETURN_IF_ERROR(driver.RunFor(*worker, [&](Cache& cache) -> absl::Status {
    KVTIER_ASSIGN_OR_RETURN(const Hit hit, cache.Probe(worker->id, chain, request.have(), pools));
    ToProto(hit, *reply.mutable_hit());
    return absl::OkStatus();
  }));
  RecordLookup(driver, start, *reply.mutable_timings());
  return absl::OkStatus();
}

absl::Status ServeAcquire(const Call& rpc, const v1::AcquireRequest& request,
                          v1::AcquireReply& reply) {
  Driver& driver = rpc.driver;
  const Time start = Clock::now();
  KVTIER_ASSIGN_OR_RETURN(const auto worker, WorkerOf(rpc, request.worker_token()));
  KVTIER_ASSIGN_OR_RETURN(const ChainRef chain, ChainOf(request.chain()));
  KVTIER_RETURN_IF_ERROR(CheckLength("request_id", request.request_id()));
  const std::chrono::milliseconds asked(request.lease_milliseconds());
  if (asked > kMaxLeaseTime) {
    return Invalid("lease_milliseconds is {}; the limit is {} seconds", asked.count(),
                   kMaxLeaseTime.count());
  }
  const Tokens tail(request.tail_tokens());
  if (tail > kMaxReportedTokens)
    return Invalid("tail_tokens is {}; the limit is {}", tail.count(), kMaxReportedTokens.count());
  const AcquireCall call{worker->id,
                         chain,
                         request.have(),
                         request.request_id(),
                         asked.count() == 0 ? kDefaultLeaseTime : asked,
                         LeaseId{RandomId()},
                         PoolsOf(driver.gpus(), *worker, request.devices()),
                         NumaNodeOf(driver, *worker, request.devices()),
                         tail};
  if (rpc.remote != nullptr) rpc.remote->BeforeAcquire(*worker, call, rpc.deadline);
  Acquired acquired;
  SizingFacts facts;
  KVTIER_RETURN_IF_ERROR(driver.RunFor(*worker, [&](Cache& cache) -> absl::Status {
    KVTIER_ASSIGN_OR_RETURN(acquired, cache.Acquire(call));
    facts = cache.SizingFactsOf(worker->id, chain.space);
    ToProto(acquired.hit, *reply.mutable_hit());
    reply.set_lease(static_cast<uint64_t>(acquired.lease));
    reply.set_declined(static_cast<v1::Decline>(acquired.declined));
    ToProto(acquired.miss, *reply.mutable_miss());
    if (!acquired.repeated && driver.recorder().is_on())
      driver.recorder().Note(*cache.RecordOf(worker->id, chain.space), facts, chain.keys, tail,
                             start);
    return absl::OkStatus();
  }));
  driver.sizing().Requested(facts, call, acquired);
  RecordLookup(driver, start, *reply.mutable_timings());
  return absl::OkStatus();
}

absl::Status Serve(Driver& driver, const v1::ReleaseRequest& request, v1::ReleaseReply& reply) {
  KVTIER_ASSIGN_OR_RETURN(const auto worker, driver.FindWorker(request.worker_token()));
  return driver.RunFor(*worker, [&](Cache& cache) {
    reply.set_held(cache.Release(worker->id, LeaseId{request.lease()}));
    return absl::OkStatus();
  });
}

absl::Status Serve(Driver& driver, const v1::CancelRequest& request, v1::CancelReply& /*reply*/) {
  if (request.transfer_id() == 0) return Invalid("transfer_id is 0, which names no transfer");
  if (request.boot_id() != driver.boot_id()) {
    return absl::FailedPreconditionError(
        "boot_id is not this daemon's; wait for the exit signal of the one that had the transfer");
  }
  driver.Cancel(request.worker_token(), request.transfer_id());
  return absl::OkStatus();
}

}  // namespace kvtier::daemon
