// The half of Driver that carries out the core's orders.
#include "base/errors.h"
#include "daemon/transfer/driver.h"
#include "daemon/transfer/host_copies.h"
#include "storage/ssd/ssd_store.h"

namespace kvtier::daemon {
namespace {

// A failing disk fails every transfer; the metrics count them all.
constexpr std::chrono::seconds kFaultLogInterval{5};

Movement MovementOf(const CopySegments& order) {
  Movement movement{.segments = order.items.size(), .bytes = order.size()};
  (order.direction == Direction::kToWorker ? movement.from : movement.to) = Tier::kRam;
  return movement;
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

void Driver::Complete(Movement movement, Time ordered, absl::FunctionRef<void(Cache&)> report) {
  movement.latency = Clock::now() - ordered;
  meter_.Record(movement);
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
  ssd_->Read(
      {std::move(order.identity), std::move(order.ram), std::move(order.ssd)}, order.checksum,
      [this, movement, segment = order.segment,
       ordered = Clock::now()](const SegmentIoResult& result) mutable {
        const ReadOutcome outcome = OutcomeOf(result.status);
        LogFault(outcome == ReadOutcome::kDamaged ? "dropped a damaged segment" : "a read failed",
                 result.status);
        movement.failed = !result.status.ok();
        Complete(movement, ordered,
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
               ordered = Clock::now()](const SegmentIoResult& result) mutable {
                LogFault("a write failed", result.status);
                movement.failed = !result.status.ok();
                const auto checksum =
                    movement.failed ? absl::StatusOr<uint64_t>(result.status) : result.checksum;
                Complete(movement, ordered,
                         [&](Cache& cache) { cache.WriteDone(segment, checksum); });
              });
}

void Driver::Execute(CopySegments order) {
  ++open_orders_;
  Transfer& transfer = *transfers_.at(order.transfer);
  if (transfer.options_.placements.empty())
    return transfer.Post(Transfer::OwnCopy{std::move(order), Clock::now()});
  auto done = [this, &transfer, movement = MovementOf(order), batch = order.batch,
               ordered = Clock::now()](const Timings& timings) {
    transfer.AddTimings(timings);
    Complete(movement, ordered,
             [id = transfer.id(), batch](Cache& cache) { cache.CopyDone(id, batch); });
  };
  CopyOnHost(cpu_, *arena_, transfer.options_.placements, std::move(order), std::move(done));
}

void Driver::FinishOwnCopy(Transfer& transfer, const Transfer::OwnCopy& copy,
                           std::optional<Duration> busy) {
  Movement movement = MovementOf(copy.order);
  movement.failed = !busy;
  if (!busy) transfer.given_up_ = true;
  Timings timings;
  if (busy) timings.Add(Phase::kExport, *busy);
  transfer.AddTimings(timings);
  Complete(movement, copy.ordered, [&](Cache& cache) {
    if (!busy) cache.Cancel(transfer.id());
    cache.CopyDone(transfer.id(), copy.order.batch);
  });
}

void Driver::CountViewed(uint64_t segments, Bytes bytes, Duration latency) {
  meter_.Record({.from = Tier::kRam, .segments = segments, .bytes = bytes, .latency = latency});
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
  Log(Level::kWarning, "SSD: {}: {}", what, Message(status));
}

}  // namespace kvtier::daemon
