// The half of Driver that carries out the core's orders.
#include "base/errors.h"
#include "daemon/transfer/driver.h"
#include "daemon/transfer/host_copies.h"
#include "storage/ssd/ssd_store.h"

namespace kvtier::daemon {
namespace {

// A failing disk fails every transfer; the metrics count them all.
constexpr std::chrono::seconds kFaultLogInterval{5};

// One for each tier that the batch touches.
Meter::Movements MovementsOf(const CopySegments& order) {
  Meter::Movements movements;
  const Time now = Clock::now();
  for (const Tier tier : kTiers) {
    Movement movement{.segments = 0, .since = now - order.waited};
    (order.direction == Direction::kToWorker ? movement.from : movement.to) = tier;
    for (const CopyItem& item : order.items) {
      if (item.tier != tier) continue;
      ++movement.segments;
      movement.bytes += item.size;
    }
    if (movement.segments > 0) movements.push_back(movement);
  }
  return movements;
}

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

Completion CompletionOfCopy(const absl::Status& status, const Timings& timings, Site site) {
  Duration busy{};
  for (const Phase phase : {Phase::kImport, Phase::kExport, Phase::kWrite})
    busy += timings[phase].value_or(Duration());
  return {status.ok(),
          timings,
          site.on_device ? busy : Duration(),
          site.on_device ? Duration() : busy,
          true,
          std::nullopt,
          absl::IsCancelled(status)};
}

}  // namespace

void Driver::ExecuteOrders() {
  if (closing_ && open_orders_ == 0) return;  // The store is closing, and reports its last commit.
  bool reads = false;
  for (Order& order : cache_->TakeOrders()) {
    reads = reads || std::holds_alternative<ReadSegment>(order);
    std::visit([this](auto& one) ABSL_NO_THREAD_SAFETY_ANALYSIS { Execute(std::move(one)); },
               order);
  }
  if (reads && !closing_) ssd_->Dispatch();
}

void Driver::Complete(Meter::Ticket ticket, const Completion& completion,
                      absl::FunctionRef<void(Cache&)> report) {
  meter_.End(ticket, completion, Clock::now());
  Complete(report);
}

void Driver::Complete(absl::FunctionRef<void(Cache&)> report) {
  const Lock lock(mutex_);
  cache_->AdvanceTo(Clock::now());
  report(*cache_);
  ExecuteOrders();
  if (--open_orders_ == 0 && closing_) progress_.NotifyAll();
}

void Driver::Execute(ReadSegment order) {
  if (closing_) return;
  ++open_orders_;
  const Meter::Ticket ticket =
      meter_.Begin({{Tier::kSsd, Tier::kRam, order.cause, 1, Padded(order.identity.size),
                     Clock::now() - order.waited}});
  ssd_->Read(
      {std::move(order.identity), std::move(order.ram), std::move(order.ssd)}, order.checksum,
      [this, ticket, segment = order.segment,
       waited = order.waited](const SegmentIoResult& result) {
        LogFault(absl::IsDataLoss(result.status) ? "dropped a damaged segment from the SSD"
                                                 : "an SSD read failed",
                 result.status);
        Complete(ticket, CompletionOf(result, Phase::kRead, waited),
                 [&](Cache& cache) { cache.ReadDone(segment, result.status, result.timings); });
      });
}

void Driver::Execute(WriteSegment order) {
  if (closing_) return;
  ++open_orders_;
  const Bytes size = Padded(order.identity.size);
  const Meter::Ticket ticket =
      meter_.Begin({{Tier::kRam, Tier::kSsd, order.cause, 1, size, order.queued}});
  ssd_->Write({std::move(order.identity), std::move(order.ram), std::move(order.ssd)},
              [this, ticket, size, segment = order.segment,
               waited = Clock::now() - order.queued](const SegmentIoResult& result) {
                LogFault("an SSD write failed", result.status);

                const auto checksum =
                    result.status.ok() ? absl::StatusOr<uint64_t>(result.checksum) : result.status;
                Complete(ticket, CompletionOf(result, Phase::kWrite, waited), [&](Cache& cache) {
                  cache.WriteDone(segment, checksum, size - result.stored);
                });
              });
}

void Driver::Execute(CopySegments order) {
  ++open_orders_;
  Transfer& transfer = *transfers_.at(order.transfer);
  const std::vector<Placement>& placements = transfer.options_.placements;
  const Meter::Ticket ticket = meter_.Begin(MovementsOf(order));
  if (placements.empty()) return transfer.Post(Transfer::OwnCopy{std::move(order), ticket});
  const Site site = SiteOf(placements.front().region->port);
  auto done = [this, &transfer, site, ticket, batch = order.batch](const absl::Status& status,
                                                                   const Timings& timings) {
    const absl::Status error = absl::IsCancelled(status) ? absl::OkStatus() : status;
    LogFault("a GPU copy failed", error);
    transfer.NoteCopy(error, timings);
    Complete(ticket, CompletionOfCopy(status, timings, site),
             [&, id = transfer.id()](Cache& cache) {
               if (!error.ok() && site.pool) cache.EmptyGpuPool(*site.pool);
               cache.CopyDone(id, batch, status.ok());
             });
  };
  if (!site.on_device) {
    return CopyOnHost(cpu_, *arena_, placements, std::move(order),
                      [done](const Timings& timings) { done(absl::OkStatus(), timings); });
  }
  Layers layers;
  // A layer's message says that all of the load's segments have that layer.
  if (transfer.options_.layers > 0 && order.items.size() == placements.size()) {
    layers = {
        transfer.options_.layers,
        [&transfer](uint32_t count) { transfer.Post(Transfer::LayerProgress{.recorded = count}); },
        [&transfer](uint32_t count) { transfer.Post(Transfer::LayerProgress{.complete = count}); }};
  }
  gpus_->Copy(placements, std::move(order), std::move(layers), transfer.abandoned_,
              std::move(done));
}

void Driver::Execute(PromoteSegment order) {
  if (closing_) return;
  ++open_orders_;
  const Meter::Ticket ticket =
      meter_.Begin({{Tier::kRam, Tier::kGpu, Cause::kPromotion, 1, order.size, Clock::now()}});
  auto done = [this, ticket, pool = order.pool, segment = order.segment](const absl::Status& status,
                                                                         const Timings& timings) {
    LogFault("a copy into the GPU tier failed", status);
    Complete(ticket, CompletionOfCopy(status, timings, {true, pool}), [&](Cache& cache) {
      if (!status.ok()) cache.EmptyGpuPool(pool);
      cache.PromotionDone(pool, segment, status.ok());
    });
  };
  gpus_->Promote(std::move(order), std::move(done));
}

void Driver::FinishOwnCopy(Transfer& transfer, const Transfer::OwnCopy& copy,
                           std::optional<Duration> busy) {
  Timings timings;
  if (busy) timings.Add(Phase::kExport, *busy);
  transfer.NoteCopy(absl::OkStatus(), timings);
  if (!busy) transfer.given_up_ = true;
  Complete(
      copy.ticket, CompletionOfCopy(busy ? absl::OkStatus() : absl::CancelledError(), timings, {}),
      [&](Cache& cache) { cache.CopyDone(transfer.id(), copy.order.batch, busy.has_value()); });
}

void Driver::Execute(ViewClosed order) {
  meter_.Record(
      {.from = order.tier, .segments = order.segments, .bytes = order.size, .since = order.opened},
      {.copied = order.copied}, Clock::now());
}

void Driver::RecordMaintenance(TierOp op, bool succeeded, Duration time, const ThreadUsage& usage) {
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

void Driver::Execute(ChangeIndex order) { ssd_->Change(std::move(order.change)); }

void Driver::Execute(CommitIndex /*order*/) { ssd_->CommitNow(); }

void Driver::Execute(ProbeSsd /*order*/) {
  if (closing_) return;
  ++open_orders_;
  ssd_->Probe([this](const absl::Status& status) {
    Complete([&](Cache& cache) { cache.SsdProbeDone(status); });
  });
}

void Driver::Execute(ResizeSsd order) {
  if (closing_) return;
  ++open_orders_;
  const auto answer = [this](const absl::Status& status) {
    LogFault("the SSD's files could not be resized", status);
    Complete([&](Cache& cache) { cache.SsdResizeDone(status); });
  };
  if (!order.moves.empty()) return ssd_->Move(std::move(order.moves), answer);
  ssd_->Resize(std::move(order.holes), order.solid_below, order.compact, answer);
}

void Driver::Execute(Notice notice) {
  const auto found = transfers_.find(notice.transfer);
  if (found == transfers_.end()) return;  // A flush that nobody waits for any more.
  Transfer& transfer = *found->second;
  if (std::holds_alternative<Abandoned>(notice.event)) {
    transfer.abandoned_ = true;
    if (transfer.options_.interrupt && !transfer.given_up_) transfer.options_.interrupt();
    return;
  }
  if (IsLast(notice.event)) {
    transfers_.erase(found);
    if (Worker* worker = transfer.options_.worker.get()) {
      worker->transfers.Remove(transfer.options_.name, transfer.options_.size);
      ForgetIfIdle(*worker);
    }
    progress_.NotifyAll();
  }
  transfer.Post(std::move(notice.event));
}

void Driver::LogFault(std::string_view what, const absl::Status& status) {
  if (status.ok() || Clock::now() < next_fault_log_.load()) return;
  next_fault_log_ = Clock::now() + kFaultLogInterval;
  Log(Level::kWarning, "{}: {}", what, Message(status));
}

}  // namespace kvtier::daemon
