// Load, View and Read: the three ways out of the cache.
#include <algorithm>

#include "base/errors.h"
#include "base/limits.h"
#include "daemon/rpc/calls.h"
#include "proto/convert.h"

namespace kvtier::daemon {
namespace {

// Small, so that a slow reader pins little.
constexpr Bytes kViewSizeForRead = MiB(16);

void Describe(const LoadFinished& finished, Timings timings, v1::LoadResult& result) {
  result.set_valid_length(finished.valid_length);
  result.set_shortfall(ToProto(finished.shortfall));
  timings.Add(finished.timings);
  ToProto(timings, *result.mutable_timings());
}

absl::Status CheckLayers(uint32_t layers, const std::vector<Placement>& placements) {
  if (layers == 0 || placements.empty()) return absl::OkStatus();
  const Region& region = *placements.front().region;
  for (const Placement& placement : placements) {
    if (region.port == nullptr || placement.region.get() != &region ||
        placement.footprint.blocks.empty())
      return Invalid("layers: all placements must name blocks of one device region");
  }
  if (region.geometry.plane_count() % layers == 0) return absl::OkStatus();
  return Invalid("layers: the region's {} planes do not split evenly into {} layers",
                 region.geometry.plane_count(), layers);
}

// The SSD is kept reading meanwhile. That locks nothing, so a hung stream keeps no RAM from others.
absl::Status AwaitStream(const Call& call, const Worker& worker, const v1::LoadRequest& request,
                         const ResolvedPlacements& resolved) {
  if (!request.has_after()) return absl::OkStatus();
  const LeaseId lease{request.lease()};
  absl::Status ready = AwaitFlag(call, worker, resolved, request.after(), [&] {
    const uint32_t first = std::ranges::min(resolved.segments, {}, &SegmentRef::position).position;
    call.driver.Run([&](Cache& cache) { cache.ReadAhead(lease, first); });
  });
  if (!ready.ok() && !absl::IsOutOfRange(ready))
    call.driver.Run([&](Cache& cache) { cache.NoteFailedRestore(lease, Shortfall::kCancelled); });
  return ready;
}

struct OpenedView {
  TransferId id;
  ViewReady ready;
};

absl::StatusOr<OpenedView> OpenView(const Call& call, const std::shared_ptr<Worker>& worker,
                                    ViewCall wanted) {
  Transfer transfer(call.driver, {.worker = worker});
  KVTIER_RETURN_IF_ERROR(call.driver.Start(transfer, [&](Cache& cache, TransferId id) {
    wanted.transfer = id;
    wanted.worker = worker->id;
    return cache.StartView(wanted);
  }));
  KVTIER_ASSIGN_OR_RETURN(Transfer::Message message, Await(call, transfer));
  return OpenedView{transfer.id(), std::get<ViewReady>(std::get<Event>(std::move(message)))};
}

// Lays the segments out back to back.
absl::StatusOr<OpenedView> PlanView(Driver& driver, const Worker& worker, const ViewCall& wanted) {
  OpenedView plan{};
  KVTIER_RETURN_IF_ERROR(driver.RunFor(worker, [&](Cache& cache) -> absl::Status {
    KVTIER_ASSIGN_OR_RETURN(plan.ready, cache.PlanView(wanted));
    return absl::OkStatus();
  }));
  Bytes offset;
  for (ViewedSegment& segment : plan.ready.segments) {
    segment.extents = {{offset, segment.ref.size}};
    offset += segment.ref.size;
  }
  return plan;
}

bool CloseView(Driver& driver, const Worker& worker, TransferId view) {
  bool held = false;
  driver.Run([&](Cache& cache) {
    held = cache.IsOpenView(worker.id, view);
    if (held) cache.Cancel(view);
  });
  return held;
}

// A reader that stalls loses its view with its lease, so each chunk is sent only if the view was
// still open after the chunk was copied.
absl::Status SendSegment(Driver& driver, const Worker& worker, TransferId view,
                         const ViewedSegment& segment, Writer<v1::ReadReply> write,
                         Timings& timings) {
  v1::ReadReply reply;
  v1::Chunk& chunk = *reply.mutable_chunk();
  chunk.set_position(segment.ref.position);
  chunk.set_group(segment.ref.group);
  chunk.set_segment_bytes(segment.ref.size.count());
  ExtentCursor cursor(segment.extents);
  Duration busy{};
  for (Bytes sent; sent < segment.ref.size; sent += Bytes(chunk.data().size())) {
    chunk.set_offset_bytes(sent.count());
    chunk.mutable_data()->clear();
    const Time start = Clock::now();
    cursor.Consume(std::min(kInlineChunkBytes, segment.ref.size - sent), [&](Extent piece) {
      chunk.mutable_data()->append(reinterpret_cast<const char*>(driver.arena().at(piece.offset)),
                                   piece.size.count());
    });
    busy += Clock::now() - start;
    bool held = false;
    driver.Run([&](Cache& cache) { held = cache.IsOpenView(worker.id, view); });
    if (!held)
      return absl::NotFoundError("lease ended while it was being read; call Acquire again");
    if (!write(reply)) return absl::CancelledError("the call was cancelled");
  }
  driver.meter().RecordPhase(Phase::kImport, busy);
  timings.Add(Phase::kImport, busy);
  return absl::OkStatus();
}

}  // namespace

absl::Status ServeLoad(const Call& call, const v1::LoadRequest& request,
                       Writer<v1::LoadReply> write, v1::LoadReply& last) {
  KVTIER_ASSIGN_OR_RETURN(const auto worker, WorkerOf(call, request.worker_token()));
  KVTIER_RETURN_IF_ERROR(call.driver.CheckLease(*worker, LeaseId{request.lease()}));
  KVTIER_ASSIGN_OR_RETURN(ResolvedPlacements resolved, Resolve(*worker, request.placements()));
  if (!request.after_event().empty()) return EventsAreRefused();
  KVTIER_RETURN_IF_ERROR(CheckLayers(request.layers(), resolved.placements));
  KVTIER_RETURN_IF_ERROR(AwaitStream(call, *worker, request, resolved));
  const WorkerStreams::Entry stream(worker->streams, call.interrupt);
  const Site site = SiteOf(resolved.placements);
  Transfer transfer(call.driver,
                    {worker, request.transfer_id(), std::move(resolved.placements),
                     request.progress(), request.layers(), nullptr, SizeOf(resolved.segments)});
  KVTIER_RETURN_IF_ERROR(call.driver.Start(transfer, [&](Cache& cache, TransferId id) {
    return cache.StartLoad({id, worker->id, LeaseId{request.lease()}, request.shard(),
                            std::move(resolved.segments), site, request.layers() > 0});
  }));
  v1::LayerProgress layers;
  while (true) {
    KVTIER_ASSIGN_OR_RETURN(const Transfer::Message message, Await(call, transfer));
    v1::LoadReply progress;
    if (const auto* more = std::get_if<Transfer::LayerProgress>(&message)) {
      layers.set_recorded(std::max(layers.recorded(), more->recorded));
      layers.set_complete(std::max(layers.complete(), more->complete));
      *progress.mutable_layers() = layers;
    } else if (const auto* finished = std::get_if<LoadFinished>(&std::get<Event>(message))) {
      Describe(*finished, transfer.timings(), *last.mutable_result());
      return absl::OkStatus();
    } else {
      progress.set_copied_length(std::get<LoadProgress>(std::get<Event>(message)).copied_length);
    }
    if (!write(progress)) return absl::CancelledError("the call was cancelled");
  }
}

absl::Status ServeView(const Call& call, bool arena_view, const v1::ViewRequest& request,
                       v1::ViewReply& reply) {
  const Tier tier = request.gpu() ? Tier::kGpu : Tier::kRam;
  if (tier == Tier::kRam && !arena_view && !request.sizes_only()) return ArenaViewIsOff();
  if (tier == Tier::kGpu && !call.driver.gpus().shares_pools()) return GpuPoolIsNotShared();
  KVTIER_ASSIGN_OR_RETURN(const auto worker, WorkerOf(call, request.worker_token()));
  KVTIER_RETURN_IF_ERROR(call.driver.CheckLease(*worker, LeaseId{request.lease()}));
  const ViewCall wanted{.lease = LeaseId{request.lease()},
                        .shard = request.shard(),
                        .first_position = request.first_position(),
                        .max_size = Bytes(request.max_bytes()),
                        .tier = tier,
                        .preferred_pool = SiteOf(worker->regions.OnlyPort()).pool};
  KVTIER_ASSIGN_OR_RETURN(const OpenedView view, request.sizes_only()
                                                     ? PlanView(call.driver, *worker, wanted)
                                                     : OpenView(call, worker, wanted));

  for (const ViewedSegment& segment : view.ready.segments) {
    v1::ViewedSegment& added = *reply.add_segments();
    added.set_position(segment.ref.position);
    added.set_group(segment.ref.group);
    ExtentCursor(segment.extents).Consume(segment.ref.size, [&](Extent piece) {
      v1::Extent& extent = *added.add_extents();
      extent.set_offset_bytes(piece.offset.count());
      extent.set_size_bytes(piece.size.count());
    });
  }
  if (view.ready.pool) {
    const GpuPort& port = *call.driver.gpus().pools()[*view.ready.pool];
    reply.mutable_gpu_pool()->set_device(port.device.uuid());
    reply.mutable_gpu_pool()->set_size_bytes(port.pool.size.count());
  }
  reply.set_view(static_cast<uint64_t>(view.id));
  reply.set_end_position(view.ready.end_position);
  Describe(view.ready.result, {}, *reply.mutable_result());
  return absl::OkStatus();
}

absl::Status Serve(Driver& driver, const v1::CloseViewRequest& request, v1::CloseViewReply& reply) {
  KVTIER_ASSIGN_OR_RETURN(const auto worker, driver.FindWorker(request.worker_token()));
  reply.set_held(CloseView(driver, *worker, TransferId{request.view()}));
  return absl::OkStatus();
}

absl::Status ServeRead(const Call& call, const v1::ReadRequest& request,
                       Writer<v1::ReadReply> write, v1::ReadReply& last) {
  KVTIER_ASSIGN_OR_RETURN(const auto worker, WorkerOf(call, request.worker_token()));
  KVTIER_RETURN_IF_ERROR(call.driver.CheckLease(*worker, LeaseId{request.lease()}));
  const WorkerStreams::Entry stream(worker->streams, call.interrupt);
  ViewCall wanted{.lease = LeaseId{request.lease()},
                  .shard = request.shard(),
                  .first_position = request.first_position(),
                  .max_size = kViewSizeForRead,
                  .copied_by_driver = true};
  Timings earlier;
  while (true) {
    KVTIER_ASSIGN_OR_RETURN(const OpenedView view, OpenView(call, worker, wanted));
    absl::Status sent;
    for (const ViewedSegment& segment : view.ready.segments) {
      if (sent.ok()) sent = SendSegment(call.driver, *worker, view.id, segment, write, earlier);
    }
    CloseView(call.driver, *worker, view.id);
    if (absl::IsCancelled(sent))
      call.driver.Run(
          [&](Cache& cache) { cache.NoteFailedRestore(wanted.lease, Shortfall::kCancelled); });
    KVTIER_RETURN_IF_ERROR(sent);
    if (view.ready.result.shortfall != Shortfall::kNone ||
        view.ready.end_position == view.ready.lease_length) {
      Describe(view.ready.result, earlier, *last.mutable_result());
      return absl::OkStatus();
    }
    earlier.Add(view.ready.result.timings);
    wanted.first_position = view.ready.end_position;
  }
}

}  // namespace kvtier::daemon
