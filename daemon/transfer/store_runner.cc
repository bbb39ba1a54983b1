#include "daemon/transfer/store_runner.h"

#include "base/overloaded.h"

namespace kvtier::daemon {
namespace {

Completion CompletionOf(const SegmentIoResult& result, Phase at_device, Duration waited) {
  Timings phases = result.timings;
  phases.Add(Phase::kQueue, waited);
  Duration host{};
  for (const Phase phase : {Phase::kVerify, Phase::kEncode, Phase::kDecode})
    host += result.timings[phase].value_or(Duration());
  return {.succeeded = result.status.ok(),
          .phases = phases,
          .device = result.timings[at_device].value_or(Duration()),
          .host = host,
          .ram_latency = result.timings[Phase::kVerify],
          .on_ssd = result.stored};
}

}  // namespace

StoreRunner::StoreRunner(StoreId id, const SsdConfig& config, std::byte* memory, CopyThreads& cpu,
                         Meter& meter, Report report)
    : id_(id),
      name_(config.directories.size() == 1 ? "the SSD tier"
                                           : "the SSD store in " + config.directories[id]),
      meter_(meter),
      report_(std::move(report)),
      files_(config, config.directories[id], memory, cpu, [this](const CommitResult& commit) {
        LogFault("an SSD commit failed", commit.status);
        RecordMaintenance(TierOp::kWrite, commit.status.ok(), commit.time, commit.usage);
        report_(CommitDone{id_, commit.status, commit.committed});
      }) {}

void StoreRunner::Execute(StoreJob job) {
  const auto resized = [this](const absl::Status& status) {
    LogFault("the SSD's files could not be resized", status);
    report_(ResizeDone{id_, status});
  };
  std::visit(Overloaded{[&](ChangeIndex& order) { files_.Change(std::move(order.change)); },
                        [&](CommitIndex&) { files_.CommitNow(); },
                        [&](ProbeStore&) {
                          files_.Probe([this](const absl::Status& status) {
                            report_(ProbeDone{id_, status});
                          });
                        },
                        [&](MoveExtents& order) { files_.Move(std::move(order.moves), resized); },
                        [&](ResizeStore& order) {
                          files_.Resize(std::move(order.holes), order.solid_below, order.reclaim,
                                        resized);
                        },
                        [&](ReadSegment& order) { Execute(std::move(order)); },
                        [&](WriteSegment& order) { Execute(std::move(order)); }},
             job);
}

void StoreRunner::Execute(ReadSegment order) {
  const Meter::Ticket ticket =
      meter_.Begin({{Tier::kSsd, Tier::kRam, order.cause, 1, Padded(order.identity.size),
                     Clock::now() - order.waited}});
  files_.Read({std::move(order.identity), std::move(order.ram), std::move(order.ssd), order.flow},
              order.checksum,
              [this, ticket, segment = order.segment,
               waited = order.waited](const SegmentIoResult& result) {
                LogFault(absl::IsDataLoss(result.status) ? "dropped a damaged segment from the SSD"
                                                         : "an SSD read failed",
                         result.status);
                meter_.End(ticket, CompletionOf(result, Phase::kRead, waited), Clock::now());
                report_(ReadDone{segment, result.status, result.timings});
              });
}

void StoreRunner::Execute(WriteSegment order) {
  const Bytes size = Padded(order.identity.size);
  const Meter::Ticket ticket =
      meter_.Begin({{Tier::kRam, Tier::kSsd, order.cause, 1, size, order.queued}});
  files_.Write({std::move(order.identity), std::move(order.ram), std::move(order.ssd), order.flow},
               [this, ticket, size, segment = order.segment,
                waited = Clock::now() - order.queued](const SegmentIoResult& result) {
                 LogFault("an SSD write failed", result.status);
                 meter_.End(ticket, CompletionOf(result, Phase::kWrite, waited), Clock::now());
                 report_(WriteDone{segment, result.status, result.checksum, size - result.stored});
               });
}

void StoreRunner::RecordMaintenance(TierOp op, bool succeeded, Duration time,
                                    const ThreadUsage& usage) {
  const Time now = Clock::now();
  Movement movement{.cause = Cause::kMaintenance,
                    .bytes = op == TierOp::kRead ? usage.read : usage.written,
                    .since = now - time};
  (op == TierOp::kRead ? movement.from : movement.to) = Tier::kSsd;
  Completion completion{
      .succeeded = succeeded, .device = time - std::min(time, usage.cpu), .host = usage.cpu};
  if (op == TierOp::kWrite) completion.phases.Add(Phase::kCommit, time);
  meter_.Record(movement, completion, now);
}

void StoreRunner::NoteErasure(const absl::Status& status) {
  LogFault("a cleared tenant's bytes could not be erased", status);
  const Lock lock(mutex_);
  latest_erasure_ = status;
}

absl::Status StoreRunner::latest_erasure() const {
  const Lock lock(mutex_);
  return latest_erasure_;
}

void StoreRunner::LogFault(std::string_view what, const absl::Status& status) {
  if (!status.ok()) faults_.Note(what, Within(files_.directory(), status));
}

}  // namespace kvtier::daemon
