#include "daemon/cache/loads.h"

#include <algorithm>
#include <bit>

#include "base/errors.h"
#include "base/limits.h"

namespace kvtier::daemon {
namespace {

// One being read, one being verified and one being copied, however large they are.
constexpr size_t kLeastItemsInWindow = 3;
// A batch that has started runs to its end, ahead of other workers' and after its own has died.
constexpr Bytes kLargestSingleBatch = GiB(8);

}  // namespace

Loads::Loads(CoreContext& context, Inventory& inventory, SsdTier& ssd, RamSpace& ram, GpuSpace& gpu,
             Reads& reads)
    : context_(context), inventory_(inventory), ssd_(ssd), ram_(ram), gpu_(gpu), reads_(reads) {
  while (promotions_.size() < context.config.gpu_pools)
    promotions_.emplace_back(context, inventory, ram, gpu, promotions_.size());
}

absl::Status Loads::StartLoad(const LoadCall& call, std::shared_ptr<Lease> lease) {
  const Namespace& space = lease->space;
  KVTIER_RETURN_IF_ERROR(CheckShard(space.shape(), call.shard));
  KVTIER_ASSIGN_OR_RETURN(std::vector<TransferItem> items,
                          ItemsByPosition(space.shape(), call.segments, "placements"));
  for (TransferItem& item : items) {
    item.segment = lease->Find(item.ref.position, space.SlotOf(item.ref.group, call.shard));
    if (item.segment == nullptr) {
      return Error(
          Code::kOutOfRange,
          "placements[{}]: position {} of group {} is not in the lease, which covers that group "
          "from {} up to {}",
          item.request_index, item.ref.position, item.ref.group,
          FirstNeeded(space.shape().groups[item.ref.group], lease->have, lease->hit.length),
          lease->hit.length);
    }
    if (item.segment->size() != item.ref.size) {
      return Invalid("placements[{}]: it has room for {} bytes, but the segment has {}",
                     item.request_index, item.ref.size.count(), item.segment->size().count());
    }
  }
  Bytes total;
  for (const TransferItem& item : items) total += Padded(item.ref.size);
  Begin({.id = call.transfer,
         .worker = call.worker,
         .lease_id = call.lease,
         .lease = std::move(lease),
         .site = call.site,
         .in_one_batch =
             call.in_one_batch && total <= std::min(ram_.capacity() / 2, kLargestSingleBatch),
         .items = std::move(items)});
  return absl::OkStatus();
}

absl::StatusOr<std::vector<TransferItem>> Loads::ItemsToView(const ViewCall& call,
                                                             const Lease& lease,
                                                             std::optional<GpuPoolId>& pool) const {
  KVTIER_RETURN_IF_ERROR(CheckShard(lease.space.shape(), call.shard));
  if (call.first_position >= lease.hit.length) {
    return Error(Code::kOutOfRange, "first_position is {}, but the lease ends at {}",
                 call.first_position, lease.hit.length);
  }
  const bool in_gpu = call.tier == Tier::kGpu;
  const Bytes allowed = in_gpu ? context_.config.gpu : ram_.capacity() / 2;
  const Bytes limit = call.max_size == Bytes(0) ? allowed : std::min(allowed, call.max_size);
  std::vector<TransferItem> items;
  Bytes total;
  for (auto next = lease.From(call.first_position); next != lease.segments.end(); ++next) {
    const uint32_t group = lease.space.GroupOf(next->segment->slot());
    if (next->segment->slot() != lease.space.SlotOf(group, call.shard)) continue;
    total += Padded(next->segment->size());
    const bool is_first = items.empty() || next->position == items.front().ref.position;
    if (in_gpu && !pool && next->segment->gpus() != 0) {
      pool = call.preferred_pool && next->segment->on_gpu(*call.preferred_pool)
                 ? *call.preferred_pool
                 : std::countr_zero(next->segment->gpus());
    }
    const bool missing = in_gpu && !(pool && next->segment->on_gpu(*pool));
    if (is_first && missing)
      return Error(Code::kFailedPrecondition, "position {} is not in the GPU tier; load it instead",
                   next->position);
    if (!is_first && (missing || total > limit || items.size() >= kMaxKeysPerCall)) {
      while (items.back().ref.position == next->position) items.pop_back();
      break;
    }
    items.push_back({{next->position, group, next->segment->size()}, items.size(), next->segment});
  }
  return items;
}

absl::StatusOr<ViewReady> Loads::PlanView(const ViewCall& call, const Lease& lease) const {
  ViewReady plan{.lease_length = lease.hit.length};
  KVTIER_ASSIGN_OR_RETURN(const std::vector<TransferItem> items,
                          ItemsToView(call, lease, plan.pool));
  for (const TransferItem& item : items) plan.segments.push_back({item.ref});
  plan.end_position = plan.result.valid_length = items.back().ref.position + 1;
  return plan;
}

absl::Status Loads::StartView(const ViewCall& call, std::shared_ptr<Lease> lease) {
  std::optional<GpuPoolId> pool;
  KVTIER_ASSIGN_OR_RETURN(std::vector<TransferItem> items, ItemsToView(call, *lease, pool));
  if (views_by_worker_[call.worker] >= kMaxTransfersPerWorker) {
    return Error(Code::kResourceExhausted,
                 "this worker has {} views open, which is the limit; close some",
                 kMaxTransfersPerWorker);
  }
  ++views_by_worker_[call.worker];
  views_.emplace(call.lease, call.transfer);
  Begin({.id = call.transfer,
         .worker = call.worker,
         .lease_id = call.lease,
         .lease = std::move(lease),
         .site = {pool.has_value(), pool},
         .is_view = true,
         .copied_by_driver = call.copied_by_driver,
         .items = std::move(items)});
  return absl::OkStatus();
}

void Loads::Begin(Load load) {
  load.end = load.items.size();
  load.attempts = {load.worker, load.is_view ? load.lease->numa_node : load.site.numa_node};
  for (TransferItem& item : load.items) {
    item.from_ssd = !item.segment->in_ram();
    ExpectRead(item, item.segment->is<SsdOnly>() && !item.segment->read_expected());
  }
  load.lease->ahead_left = {};  // The load reads on by itself.
  load.timings = std::exchange(load.lease->unclaimed_timings, {});
  const TransferId id = load.id;
  Advance(loads_.emplace(id, std::move(load)).first->second);
}

void Loads::Advance(Load& load) {
  short_of_ram_.erase({load.queue, load.id});
  if (load.is_open) return;
  load.lease->last_active = context_.now;
  size_t started = 0;
  for (bool moved = true; moved;) {
    moved = Fetch(load, started);
    moved = Deliver(load) || moved;
  }
  if (load.delivered < load.end || !load.batches.empty()) return;
  short_of_ram_.erase({load.queue, load.id});
  if (load.is_view) return OpenView(load);
  const LoadFinished result = Conclude(load);
  // A worker that stages its transfers loads a lease in several parts.
  if (result.shortfall == Shortfall::kNone) reads_.ReadAhead(load.lease, result.valid_length);
  if (load.site.pool && result.shortfall == Shortfall::kNone)
    promotions_[*load.site.pool].Add(load.lease, std::move(load.items));
  context_.Notify(load.id, result);
  Remove(load);
}

bool Loads::Fetch(Load& load, size_t& started) {
  const size_t before = load.fetched;
  for (; load.fetched < load.end && started < kStartsInAStep; ++load.fetched) {
    const size_t oldest = load.batches.empty() ? load.delivered : load.batches.begin()->first;
    if (!load.in_one_batch && load.fetched - oldest >= kLeastItemsInWindow &&
        load.window >= context_.config.read_window)
      break;
    TransferItem& item = load.items[load.fetched];
    Segment& segment = *item.segment;
    // After damage it is gone, or has been published anew, perhaps with another size.
    if (!segment.stored() || segment.size() != item.ref.size) {
      CutShort(load, load.fetched, Shortfall::kDamaged);
      break;
    }
    if (load.site.pool && segment.on_gpu(*load.site.pool)) item.tier = Tier::kGpu;
    const bool at_hand = item.tier == Tier::kGpu || segment.in_ram();
    if (!at_hand && !ssd_.Serves(segment)) {
      CutShort(load, load.fetched, Shortfall::kReadError);
      break;
    }
    if (!at_hand && segment.is<SsdOnly>()) ++started;
    const auto lack = at_hand ? std::nullopt : reads_.Fetch(segment, load.id, load.attempts);
    if (lack) {
      load.in_one_batch = false;  // Waiting with everything locked could wait for ever.
      // A view that has a whole position settles for less; its own locks may be what fills RAM.
      const bool drained = load.delivered == load.fetched && load.batches.empty();
      const bool has_some = load.is_view && item.ref.position != load.items.front().ref.position;
      if (drained && (has_some || *lack == RamSpace::Lack::kForGood)) {
        CutShort(load, load.fetched, has_some ? Shortfall::kNone : Shortfall::kNoRoom);
      } else {
        short_of_ram_.erase({load.queue, load.id});
        load.queue = {reads_.StoreIsBusy(segment) ? segment.store() : std::nullopt,
                      TenantOf(segment).id};
        short_of_ram_.emplace(load.queue, load.id);
      }
      break;
    }
    ExpectRead(item, false);
    if (item.tier == Tier::kGpu) {
      gpu_.Lock(*load.site.pool, segment);
    } else {
      inventory_.Lock(segment);
    }
    load.window += Padded(item.ref.size);
    load.attempts.lacking_since = load.attempts.waiting_for_write_since = std::nullopt;
  }
  return load.fetched > before;
}

bool Loads::IsReady(const Load& load, size_t item) {
  return item < load.fetched &&
         (load.items[item].tier == Tier::kGpu || load.items[item].segment->in_ram());
}

const ExtentList& Loads::ExtentsOf(const Load& load, const TransferItem& item) const {
  return item.tier == Tier::kGpu ? gpu_.ExtentsOf(*load.site.pool, *item.segment)
                                 : item.segment->ram();
}

bool Loads::Deliver(Load& load) {
  const size_t before = load.delivered;
  if (load.is_view) {
    while (IsReady(load, load.delivered))
      load.window -= Padded(load.items[load.delivered++].ref.size);
    return load.delivered > before;
  }
  if (load.in_one_batch) {
    while (IsReady(load, load.ready)) ++load.ready;
    if (load.ready < load.end) return false;
  }
  const CopyWindow window(context_.config, load.site);
  while (window.HasRoom(load.batches.size(), load.copying) && IsReady(load, load.delivered)) {
    CopySegments order{load.id, Direction::kToWorker, load.delivered};
    order.flow = load.lease->space.tenant().flow();
    for (Bytes size; (load.in_one_batch || size < window.batch()) && IsReady(load, load.delivered);
         ++load.delivered) {
      const TransferItem& item = load.items[load.delivered];
      order.items.push_back({item.request_index, item.ref.size, ExtentsOf(load, item), item.tier});
      size += item.ref.size;
      load.copying += item.ref.size;
    }
    load.batches.emplace(order.batch, load.delivered);
    TimeBatch(load, order.batch, load.delivered, true);
    ram_.BeginWork(load.lease->space.tenant());
    context_.orders.emplace_back(std::move(order));
  }
  return load.delivered > before;
}

void Loads::CutShort(Load& load, size_t end, Shortfall why) {
  if (end >= load.end) return;
  Unlock(load, end, load.fetched);
  for (size_t i = end; i < load.end; ++i) ExpectRead(load.items[i], false);
  load.fetched = std::min(load.fetched, end);
  load.end = end;
  load.shortfall = why;
}

void Loads::Unlock(Load& load, size_t from, size_t to) {
  for (size_t i = from; i < to; ++i) {
    Segment& segment = *load.items[i].segment;
    if (load.items[i].tier == Tier::kGpu) {
      gpu_.Unlock(*load.site.pool, segment);
    } else {
      inventory_.Unlock(segment);
    }
  }
}

void Loads::ExpectRead(TransferItem& item, bool expected) {
  if (std::exchange(item.read_expected, expected) == expected) return;
  Inventory::SetReadExpected(*item.segment, expected);
  Work& total = context_.costs.speeds[Tier::kSsd].expected;
  expected ? total += {1, item.ref.size} : total -= {1, item.ref.size};
  Bytes& of_tenant = TenantOf(*item.segment).expected_reads;
  expected ? of_tenant += item.ref.size : of_tenant -= item.ref.size;
}

void Loads::TimeBatch(const Load& load, size_t from, size_t to, bool begin) {
  PerTier<Work> work;
  for (size_t i = from; i < to; ++i) work[load.items[i].tier] += {1, load.items[i].ref.size};
  for (const Tier tier : kTiers) {
    if (work[tier].segments == 0) continue;
    TierSpeed& speed = context_.costs.speeds[tier];
    begin ? speed.Begin(work[tier], context_.now) : speed.End(work[tier], context_.now);
  }
}

LoadFinished Loads::Conclude(const Load& load) {
  Lease& lease = *load.lease;
  const size_t end = std::min(load.end, load.first_failed);
  const Shortfall shortfall = load.first_failed >= load.end ? load.shortfall
                              : load.cancelled              ? Shortfall::kCancelled
                                                            : Shortfall::kDeviceError;
  const uint32_t reached =
      end < load.items.size() ? load.items[end].ref.position : load.items.back().ref.position + 1;
  const bool complete = shortfall == Shortfall::kNone;
  const LoadFinished result{
      complete ? reached : UsableLength(lease.space.shape(), lease.have, lease.hit.length, reached),
      shortfall, load.timings};
  if (lease.is_loan) return result;
  lease.CountRestore(result, context_);
  for (size_t i = 0; i < end; ++i) context_.counters.delivered += load.items[i].ref.size;
  return result;
}

void Loads::OpenView(Load& view) {
  // A view holds whole positions only.
  while (view.end > 0 && view.end < view.items.size() &&
         view.items[view.end - 1].ref.position == view.items[view.end].ref.position) {
    CutShort(view, view.end - 1, view.shortfall);
  }
  view.is_open = true;
  view.opened = context_.now;
  if (!view.site.pool && view.end > 0) ram_.ViewOpened();
  ViewReady ready{
      .lease_length = view.lease->hit.length, .result = Conclude(view), .pool = view.site.pool};
  ready.end_position = ready.result.valid_length;
  for (size_t i = 0; i < view.end; ++i)
    ready.segments.push_back({view.items[i].ref, ExtentsOf(view, view.items[i])});
  if (view.shortfall == Shortfall::kNone) reads_.ReadAhead(view.lease, ready.end_position);
  if (view.site.pool && view.end > 0) promotions_[*view.site.pool].Add(view.lease, view.items);
  context_.Notify(view.id, std::move(ready));
}

void Loads::Remove(Load& load) {
  const TransferId id = load.id;
  views_.erase({load.lease_id, id});
  if (load.is_view && --views_by_worker_[load.worker] == 0) views_by_worker_.erase(load.worker);
  short_of_ram_.erase({load.queue, id});
  loads_.erase(id);
}

void Loads::Complete(const PromotionDone& done) {
  promotions_[done.pool].Done(inventory_[done.segment], done.succeeded);
}

void Loads::Complete(const ReadDone& done) {
  const auto& [id, status, timings] = done;
  const std::vector<TransferId> waiters = reads_.Complete(done);
  // All must learn of a failure before any moves on and perhaps reads the segment again.
  for (const TransferId waiter : waiters) {
    const auto found = loads_.find(waiter);
    if (found == loads_.end()) continue;
    Load& load = found->second;
    load.timings.Add(timings);
    for (size_t i = load.delivered; !status.ok() && i < load.fetched; ++i) {
      if (load.items[i].segment->id() != id || load.items[i].tier == Tier::kGpu) continue;
      CutShort(load, i, absl::IsDataLoss(status) ? Shortfall::kDamaged : Shortfall::kReadError);
    }
  }
  for (const TransferId waiter : waiters) {
    if (const auto found = loads_.find(waiter); found != loads_.end()) Advance(found->second);
  }
}

void Loads::GiveUpOnStores() {
  for (auto next = loads_.begin(); next != loads_.end();) {
    Load& load = (next++)->second;
    size_t ready = load.delivered;
    while (IsReady(load, ready) ||
           (ready < load.fetched && ssd_.Serves(*load.items[ready].segment)))
      ++ready;
    if (ready < load.fetched) CutShort(load, ready, Shortfall::kReadError);
    Advance(load);
  }
}

bool Loads::Complete(const CopyDone& done) {
  const TransferId id = done.transfer;
  const size_t batch = done.batch;
  const auto found = loads_.find(id);
  if (found == loads_.end()) return false;
  Load& load = found->second;
  const bool was_oldest = load.batches.begin()->first == batch;
  const size_t end = load.batches.extract(batch).mapped();
  for (size_t i = batch; i < end; ++i) {
    load.copying -= load.items[i].ref.size;
    load.window -= Padded(load.items[i].ref.size);
    Segment& segment = *load.items[i].segment;
    // Other ranks load a replicated segment too, and a promotion copies from RAM afterwards.
    inventory_.SetDelivered(
        segment, inventory_.policy().RecyclesRestores() && load.items[i].from_ssd &&
                     segment.leases() == 1 && !load.site.pool &&
                     !load.lease->space.shape().groups[load.items[i].ref.group].replicated);
  }
  TimeBatch(load, batch, end, false);
  Unlock(load, batch, end);
  ram_.EndWork(load.lease->space.tenant());
  if (!done.succeeded) {
    load.first_failed = std::min(load.first_failed, batch);
    CutShort(load, load.delivered, Shortfall::kDeviceError);
  }
  const size_t oldest = load.batches.empty() ? load.delivered : load.batches.begin()->first;
  if (was_oldest && oldest < std::min(load.end, load.first_failed))
    context_.Notify(id, LoadProgress{load.items[oldest].ref.position});
  Advance(load);
  return true;
}

bool Loads::Cancel(TransferId id) {
  const auto found = loads_.find(id);
  if (found == loads_.end()) return false;
  Load& load = found->second;
  if (load.is_view) {
    if (load.is_open && load.end > 0) {
      ViewClosed closed{load.items.front().tier, load.end, {}, load.opened, load.copied_by_driver};
      for (size_t i = 0; i < load.end; ++i) closed.size += load.items[i].ref.size;
      if (!load.lease->is_loan) context_.orders.emplace_back(closed);
      if (!load.site.pool) ram_.ViewClosed();
    }
    CutShort(load, 0, Shortfall::kCancelled);
    if (!load.is_open) OpenView(load);
    Remove(load);
  } else {
    if (!std::exchange(load.cancelled, true) && !load.batches.empty())
      context_.Notify(id, Abandoned{});
    CutShort(load, load.delivered, Shortfall::kCancelled);
    Advance(load);
  }
  return true;
}

bool Loads::IsOpenView(TransferId id, WorkerId worker) const {
  const auto found = loads_.find(id);
  return found != loads_.end() && found->second.is_open && found->second.worker == worker;
}

size_t Loads::CloseViews(LeaseId lease, std::optional<WorkerId> worker) {
  std::vector<TransferId> closing;
  for (auto next = views_.lower_bound({lease, TransferId{}});
       next != views_.end() && next->first == lease; ++next) {
    if (!worker || loads_.at(next->second).worker == *worker) closing.push_back(next->second);
  }
  for (const TransferId id : closing) Cancel(id);
  return closing.size();
}

void Loads::CancelAllOf(WorkerId worker) {
  for (auto next = loads_.begin(); next != loads_.end();) {
    const Load& load = (next++)->second;
    if (load.worker == worker) Cancel(load.id);
  }
}

// This runs after every call. If a queue's first load has to wait for running transfers, then so do
// most of those behind it. Only one of them is asked, in turn, in case it needs less.
void Loads::Retry() {
  for (auto next = short_of_ram_.begin(); next != short_of_ram_.end();) {
    const auto [queue, id] = *next;
    Advance(loads_.at(id));
    const bool blocks =
        short_of_ram_.contains({queue, id}) && (queue.first || ram_.expects_completion());
    next = short_of_ram_.upper_bound({queue, blocks ? TransferId{UINT64_MAX} : id});
  }
  if (short_of_ram_.size() < 2) return;
  const auto next = short_of_ram_.upper_bound(asked_in_turn_);
  asked_in_turn_ = next == short_of_ram_.end() ? *short_of_ram_.begin() : *next;
  Advance(loads_.at(asked_in_turn_.second));
}

void Loads::KeepWaitingLeasesActive() {
  for (const auto& [queue, id] : short_of_ram_) loads_.at(id).lease->last_active = context_.now;
}

}  // namespace kvtier::daemon
