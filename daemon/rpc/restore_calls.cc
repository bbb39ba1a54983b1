// Load, View and Read: the three ways out of the cache.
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

absl::StatusOr<std::vector<gpu::Event>> LayerEvents(const v1::LoadRequest& request,
                                                    const std::vector<Placement>& placements) {
  std::vector<gpu::Event> events;
  if (request.layer_events().empty() || placements.empty()) return events;
  const Region& region = *placements.front().region;
  for (const Placement& placement : placements) {
    if (placement.region.get() != &region || placement.footprint.blocks.empty())
      return Invalid("layer_events: all placements must name blocks of one region");
  }
  if (region.geometry.plane_count() % request.layer_events_size() != 0) {
    return Invalid("layer_events: the region's {} planes do not split evenly into {} layers",
                   region.geometry.plane_count(), request.layer_events_size());
  }
  for (const std::string& handle : request.layer_events()) {
    absl::StatusOr<gpu::Event> event = region.EventOf(handle);
    if (!event.ok()) return Within(fmt::format("layer_events[{}]", events.size()), event.status());
    events.push_back(*std::move(event));
  }
  return events;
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
  KVTIER_ASSIGN_OR_RETURN(const auto worker, call.driver.FindWorker(request.worker_token()));
  KVTIER_ASSIGN_OR_RETURN(ResolvedPlacements resolved, Resolve(*worker, request.placements()));
  KVTIER_ASSIGN_OR_RETURN(std::vector<gpu::Event> layer_events,
                          LayerEvents(request, resolved.placements));
  if (absl::Status ready = AwaitEvent(call, *worker, resolved, request.after_event());
      !ready.ok()) {
    const Shortfall why = absl::IsAborted(ready) ? Shortfall::kDeviceError : Shortfall::kCancelled;
    call.driver.Run([&](Cache& cache) { cache.NoteFailedRestore(LeaseId{request.lease()}, why); });
    return ready;
  }
  const WorkerStreams::Entry stream(worker->streams, call.interrupt);
  Transfer transfer(call.driver, {worker, request.transfer_id(), std::move(resolved.placements),
                                  request.progress(), std::move(layer_events), nullptr,
                                  SizeOf(resolved.segments)});
  KVTIER_RETURN_IF_ERROR(call.driver.Start(transfer, [&](Cache& cache, TransferId id) {
    return cache.StartLoad({id, worker->id, LeaseId{request.lease()}, request.shard(),
                            std::move(resolved.segments), call.driver.gpus().SiteOf(resolved.port),
                            !request.layer_events().empty()});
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
  if (tier == Tier::kRam && !arena_view) return ArenaViewIsOff();
  if (tier == Tier::kGpu && !call.driver.gpus().shared_pool())
    return absl::PermissionDeniedError("the daemon runs without --share-gpu-pool; use Load");
  KVTIER_ASSIGN_OR_RETURN(const auto worker, call.driver.FindWorker(request.worker_token()));
  KVTIER_ASSIGN_OR_RETURN(const OpenedView view,
                          OpenView(call, worker,
                                   {.lease = LeaseId{request.lease()},
                                    .shard = request.shard(),
                                    .first_position = request.first_position(),
                                    .max_size = Bytes(request.max_bytes()),
                                    .tier = tier}));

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
  KVTIER_ASSIGN_OR_RETURN(const auto worker, call.driver.FindWorker(request.worker_token()));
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
