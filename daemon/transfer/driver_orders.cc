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
std::vector<Movement> MovementsOf(const CopySegments& order) {
  std::vector<Movement> movements;
  for (const Tier tier : kTiers) {
    Movement movement{.segments = 0};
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

ReadOutcome OutcomeOf(const absl::Status& status) {
  if (status.ok()) return ReadOutcome::kVerified;
  return absl::IsDataLoss(status) ? ReadOutcome::kDamaged : ReadOutcome::kFailed;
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

void Driver::Complete(std::vector<Movement> movements, bool succeeded, Time ordered,
                      absl::FunctionRef<void(Cache&)> report) {
  for (Movement& movement : movements) {
    movement.latency = Clock::now() - ordered;
    movement.failed = !succeeded;
    meter_.Record(movement);
  }
  const Lock lock(mutex_);
  cache_->AdvanceTo(Clock::now());
  report(*cache_);
  ExecuteOrders();
  if (--open_orders_ == 0 && closing_) progress_.NotifyAll();
}

void Driver::Execute(ReadSegment order) {
  if (closing_) return;
  ++open_orders_;
  Movement movement{.from = Tier::kSsd,
                    .to = Tier::kRam,
                    .cause = order.cause,
                    .bytes = Padded(order.identity.size)};
  ssd_->Read({std::move(order.identity), std::move(order.ram), std::move(order.ssd)},
             order.checksum,
             [this, movement, segment = order.segment,
              ordered = Clock::now()](const SegmentIoResult& result) {
               const ReadOutcome outcome = OutcomeOf(result.status);
               LogFault(outcome == ReadOutcome::kDamaged ? "dropped a damaged segment from the SSD"
                                                         : "an SSD read failed",
                        result.status);
               Complete({movement}, result.status.ok(), ordered,
                        [&](Cache& cache) { cache.ReadDone(segment, outcome, result.timings); });
             });
}

void Driver::Execute(WriteSegment order) {
  if (closing_) return;
  ++open_orders_;
  Movement movement{.from = Tier::kRam,
                    .to = Tier::kSsd,
                    .cause = order.cause,
                    .bytes = Padded(order.identity.size)};
  ssd_->Write({std::move(order.identity), std::move(order.ram), std::move(order.ssd)},
              [this, movement, segment = order.segment,
               ordered = Clock::now()](const SegmentIoResult& result) {
                LogFault("an SSD write failed", result.status);
                const auto checksum =
                    !result.status.ok() ? absl::StatusOr<uint64_t>(result.status) : result.checksum;
                Complete({movement}, checksum.ok(), ordered,
                         [&](Cache& cache) { cache.WriteDone(segment, checksum); });
              });
}

void Driver::Execute(CopySegments order) {
  ++open_orders_;
  Transfer& transfer = *transfers_.at(order.transfer);
  const std::vector<Placement>& placements = transfer.options_.placements;
  if (placements.empty()) return transfer.Post(Transfer::OwnCopy{std::move(order), Clock::now()});
  const Site site = gpus_->SiteOf(placements.front().region->port);
  auto done = [this, &transfer, site, movements = MovementsOf(order), batch = order.batch,
               ordered = Clock::now()](const absl::Status& status, const Timings& timings) {
    LogFault("a GPU copy failed", status);
    transfer.NoteCopy(status, timings);
    Complete(movements, status.ok(), ordered, [&, id = transfer.id()](Cache& cache) {
      if (!status.ok() && site == Site::kDeviceWithPool) cache.EmptyGpuTier();
      cache.CopyDone(id, batch, status.ok());
    });
  };
  if (site == Site::kHost) {
    return CopyOnHost(cpu_, *arena_, placements, std::move(order),
                      [done](const Timings& timings) { done(absl::OkStatus(), timings); });
  }
  LayerSignals layers;
  // A layer's signal says that all of the load's segments have that layer.
  if (!transfer.options_.layer_events.empty() && order.items.size() == placements.size()) {
    layers = {
        transfer.options_.layer_events,
        [&transfer](uint32_t count) { transfer.Post(Transfer::LayerProgress{.recorded = count}); },
        [&transfer](uint32_t count) { transfer.Post(Transfer::LayerProgress{.complete = count}); }};
  }
  gpus_->Copy(placements, std::move(order), std::move(layers), std::move(done));
}

void Driver::Execute(PromoteSegment order) {
  if (closing_) return;
  ++open_orders_;
  const Movement movement{
      .from = Tier::kRam, .to = Tier::kGpu, .cause = Cause::kPromotion, .bytes = order.size};
  auto done = [this, movement, segment = order.segment, ordered = Clock::now()](
                  const absl::Status& status, const Timings&) {
    LogFault("a copy into the GPU tier failed", status);
    Complete({movement}, status.ok(), ordered, [&](Cache& cache) {
      if (!status.ok()) cache.EmptyGpuTier();
      cache.PromotionDone(segment, status.ok());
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
  Complete(MovementsOf(copy.order), busy.has_value(), copy.ordered, [&](Cache& cache) {
    cache.CopyDone(transfer.id(), copy.order.batch, busy.has_value());
  });
}

void Driver::CountViewed(Tier tier, uint64_t segments, Bytes bytes, Duration latency) {
  meter_.Record({.from = tier, .segments = segments, .bytes = bytes, .latency = latency});
}

void Driver::Execute(ChangeIndex order) { ssd_->Change(std::move(order.change)); }

void Driver::Execute(CommitIndex /*order*/) { ssd_->CommitNow(); }

void Driver::Execute(Notice notice) {
  const auto found = transfers_.find(notice.transfer);
  if (found == transfers_.end()) return;  // A flush that nobody waits for any more.
  Transfer& transfer = *found->second;
  if (std::holds_alternative<PublishAbandoned>(notice.event)) {
    if (transfer.options_.interrupt && !transfer.given_up_) transfer.options_.interrupt();
    return;
  }
  if (IsLast(notice.event)) {
    transfers_.erase(found);
    if (Worker* worker = transfer.options_.worker.get()) {
      worker->transfers.Remove(transfer.options_.name);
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
