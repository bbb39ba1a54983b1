#include "daemon/transfer/host_copies.h"

#include <atomic>

#include "storage/copy/host_copy.h"

namespace kvtier::daemon {
namespace {

struct Part {
  size_t item;
  Extent bytes;
};

using Slice = std::vector<Part>;

struct Batch {
  const Arena& arena;
  const std::vector<Placement>& placements;
  const CopySegments order;
  absl::AnyInvocable<void(const Timings&)> done;
  const Time ordered = Clock::now();
  Bytes size;
  std::atomic<size_t> slices_left = 0;
  std::atomic<Duration::rep> waited = -1;  // Until the first slice started.
  std::atomic<Duration::rep> busy = 0;
};

std::vector<Slice> CutIntoSlices(const std::vector<CopyItem>& items) {
  std::vector<Slice> slices;
  Bytes room;
  for (size_t item = 0; item < items.size(); ++item) {
    for (Bytes at; at < items[item].size;) {
      if (room == Bytes(0)) {
        slices.emplace_back();
        room = kSliceSize;
      }
      const Bytes size = std::min(room, items[item].size - at);
      slices.back().push_back({item, {at, size}});
      at += size;
      room -= size;
    }
  }
  return slices;
}

void CopySlice(const Batch& batch, const Slice& slice) {
  const HostCopier copier(batch.size);
  const bool to_worker = batch.order.direction == Direction::kToWorker;
  for (const Part& part : slice) {
    const CopyItem& item = batch.order.items[part.item];
    const Placement& placement = batch.placements[item.request_index];
    placement.region->geometry.ForEachCopy(
        placement.footprint, item.extents, part.bytes, [&](const Range& range, Bytes arena_offset) {
          std::byte* in_region =
              placement.region->host_buffers[range.buffer].data() + range.offset.count();
          std::byte* in_arena = batch.arena.at(arena_offset);
          copier.Copy(to_worker ? in_region : in_arena, to_worker ? in_arena : in_region,
                      range.size);
        });
  }
}

void RunSlice(Batch& batch, const Slice& slice) {
  const Time start = Clock::now();
  Duration::rep unset = -1;
  batch.waited.compare_exchange_strong(unset, (start - batch.ordered).count());
  CopySlice(batch, slice);
  batch.busy += (Clock::now() - start).count();
  if (--batch.slices_left > 0) return;
  Timings timings;
  timings.Add(Phase::kQueue, Duration(batch.waited));
  timings.Add(batch.order.direction == Direction::kToWorker ? Phase::kImport : Phase::kExport,
              Duration(batch.busy));
  batch.done(timings);
}

}  // namespace

void CopyOnHost(ThreadPool& pool, const Arena& arena, const std::vector<Placement>& placements,
                CopySegments order, absl::AnyInvocable<void(const Timings&)> done) {
  const auto priority = order.direction == Direction::kToWorker ? ThreadPool::Priority::kRestore
                                                                : ThreadPool::Priority::kPublish;
  std::vector<Slice> slices = CutIntoSlices(order.items);
  const std::shared_ptr<Batch> batch(
      new Batch{arena, placements, std::move(order), std::move(done)});
  for (const CopyItem& item : batch->order.items) batch->size += item.size;
  batch->slices_left = slices.size();
  const Charge charge{batch->order.flow, batch->size / slices.size()};
  for (Slice& slice : slices)
    pool.Post([batch, slice = std::move(slice)] { RunSlice(*batch, slice); }, priority, charge);
}

}  // namespace kvtier::daemon
