// The half of Driver that carries out the core's orders.
#include <bit>

#include "base/errors.h"
#include "daemon/transfer/driver.h"
#include "daemon/transfer/host_copies.h"
#include "daemon/transfer/store_runner.h"

namespace kvtier::daemon {
namespace {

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

bool MovesASegment(const StoreJob& job) {
  return std::holds_alternative<ReadSegment>(job) || std::holds_alternative<WriteSegment>(job);
}

}  // namespace

// Transfers may start in any order, so they start once the lock is free. The other orders keep
// their sequence by being passed on under it.
void Driver::ExecuteOrders() {
  if (closing_ && open_orders_ == 0)
    return;  // The stores are closing, and report their last commits.
  StoreSet transferring = 0;
  for (Order& order : cache_->TakeOrders()) {
    if (const auto* of_store = std::get_if<StoreOrder>(&order);
        of_store != nullptr && MovesASegment(of_store->job) && !closing_)
      transferring |= StoreSet{1} << of_store->store;
    std::visit([this](auto& one) ABSL_NO_THREAD_SAFETY_ANALYSIS { Execute(std::move(one)); },
               order);
  }
  for (; transferring != 0; transferring &= transferring - 1)
    mutex_.AfterUnlock(
        [store = stores_[std::countr_zero(transferring)].get()] { store->files().Dispatch(); });
  if (cache_->has_backlog()) backlog_.notify_one();
}

void Driver::Complete(const OrderDone& done) {
  const Lock lock(mutex_);
  cache_->AdvanceTo(Clock::now());
  cache_->Complete(done);
  ExecuteOrders();
  if (!std::holds_alternative<CommitDone>(done) && --open_orders_ == 0 && closing_)
    progress_.notify_all();
}

void Driver::Execute(StoreOrder order) {
  if (StoreRunner::IsAnswered(order.job)) {
    if (closing_) return;
    ++open_orders_;
  }
  StoreRunner& store = *stores_[order.store];
  if (!MovesASegment(order.job)) return store.Execute(std::move(order.job));
  mutex_.AfterUnlock(
      [&store, job = std::move(order.job)]() mutable { store.Execute(std::move(job)); });
}

void Driver::Execute(CopySegments order) {
  ++open_orders_;
  Transfer& transfer = *transfers_.at(order.transfer);
  if (transfer.options_.placements.empty()) {
    const Meter::Ticket ticket = meter_.Begin(MovementsOf(order));
    return transfer.Post(Transfer::OwnCopy{std::move(order), ticket});
  }
  mutex_.AfterUnlock([this, &transfer, order = std::move(order)]() mutable {
    StartCopy(transfer, std::move(order));
  });
}

void Driver::StartCopy(Transfer& transfer, CopySegments order) {
  const std::vector<Placement>& placements = transfer.options_.placements;
  const Meter::Ticket ticket = meter_.Begin(MovementsOf(order));
  const Site site = SiteOf(placements);
  auto done = [this, &transfer, site, ticket, batch = order.batch](const absl::Status& status,
                                                                   const Timings& timings) {
    const absl::Status error = absl::IsCancelled(status) ? absl::OkStatus() : status;
    faults_.Note("a GPU copy failed", error);
    transfer.NoteCopy(error, timings);
    meter_.End(ticket, CompletionOfCopy(status, timings, site), Clock::now());
    Complete(CopyDone{transfer.id(), batch, status.ok(), error.ok() ? std::nullopt : site.pool});
  };
  if (!site.on_device) {
    ThreadPool& pool =
        site.numa_node ? cpu_.On(*site.numa_node) : cpu_.Near(order.items.front().extents);
    return CopyOnHost(pool, *arena_, placements, std::move(order),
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
    faults_.Note("a copy into the GPU tier failed", status);
    meter_.End(ticket, CompletionOfCopy(status, timings, {true, pool}), Clock::now());
    Complete(PromotionDone{pool, segment, status.ok()});
  };
  gpus_->Promote(std::move(order), std::move(done));
}

void Driver::FinishOwnCopy(Transfer& transfer, const Transfer::OwnCopy& copy,
                           std::optional<Duration> busy, Phase phase) {
  Timings timings;
  if (busy) timings.Add(phase, *busy);
  transfer.NoteCopy(absl::OkStatus(), timings);
  if (!busy) transfer.given_up_ = true;
  meter_.End(copy.ticket,
             CompletionOfCopy(busy ? absl::OkStatus() : absl::CancelledError(), timings, {}),
             Clock::now());
  Complete(CopyDone{transfer.id(), copy.order.batch, busy.has_value()});
}

void Driver::Execute(ViewClosed order) {
  meter_.Record(
      {.from = order.tier, .segments = order.segments, .bytes = order.size, .since = order.opened},
      {.copied = order.copied}, Clock::now());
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
  if (!IsLast(notice.event)) return transfer.Post(std::move(notice.event));
  transfers_.erase(found);
  progress_.notify_all();
  // A flush may be given up as soon as the lock is free. A worker's transfer awaits its last event.
  Worker* worker = transfer.options_.worker.get();
  if (worker == nullptr) return transfer.Post(std::move(notice.event));
  worker->transfers.Remove(transfer.options_.name, transfer.options_.size);
  ForgetIfIdle(*worker);
  mutex_.AfterUnlock(
      [&transfer, event = std::move(notice.event)]() mutable { transfer.Post(std::move(event)); });
}

}  // namespace kvtier::daemon
