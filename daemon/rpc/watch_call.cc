// Watch: streams what a namespace holds.
#include "absl/cleanup/cleanup.h"
#include "base/errors.h"
#include "daemon/rpc/calls.h"

namespace kvtier::daemon {
namespace {

// Also gathers a publish's and its writes' changes into few messages.
constexpr std::chrono::milliseconds kWatchPollPeriod{20};
// With the largest notes, this stays under the 4 MiB that gRPC clients accept by default.
constexpr size_t kPositionsInAMessage = 128;

std::vector<WatchedPosition> ParentsFirst(std::deque<WatchedPosition> positions) {
  absl::flat_hash_map<std::string_view, size_t> unplaced;
  for (size_t i = 0; i < positions.size(); ++i) unplaced.emplace(positions[i].key, i);
  std::vector<size_t> order;
  for (const WatchedPosition& position : positions) {
    const auto placed = std::ssize(order);
    for (auto next = unplaced.extract(position.key); next;
         next = unplaced.extract(positions[order.back()].parent))
      order.push_back(next.mapped());
    std::reverse(order.begin() + placed, order.end());
  }
  std::vector<WatchedPosition> sorted;
  sorted.reserve(order.size());
  for (const size_t index : order) sorted.push_back(std::move(positions[index]));
  return sorted;
}

bool Send(const WatchStep& step, Writer<v1::WatchReply> write) {
  size_t sent = 0;
  do {
    v1::WatchReply reply;
    if (sent == 0) reply.set_reset(static_cast<v1::Reset>(step.reset));
    for (const size_t end = std::min(sent + kPositionsInAMessage, step.positions.size());
         sent < end; ++sent) {
      const WatchedPosition& position = step.positions[sent];
      v1::WatchedPosition& added = *reply.add_positions();
      added.set_key(position.key);
      added.set_parent(position.parent);
      added.set_stored(position.stored);
      added.set_in_ram(position.in_ram);
      added.set_on_ssd(position.on_ssd);
      added.set_has_every_group(position.has_every_group);
      if (position.note) added.set_note(*position.note);
    }
    reply.set_ends_snapshot(step.ends_snapshot && sent == step.positions.size());
    if (!write(reply)) return false;
  } while (sent < step.positions.size());
  return true;
}

// Gives a whole snapshot, or some changes.
absl::StatusOr<WatchStep> NextToSend(const Call& call, const Worker& worker, const Digest& space,
                                     WatchId watch) {
  WatchStep gathered;
  std::deque<WatchedPosition> positions;  // Grows under the lock, so it must not reallocate.
  absl::Status status;
  call.driver.RunInSteps([&](Cache& cache) {
    absl::StatusOr<WatchStep> step = cache.NextOfWatch(worker.id, space, watch);
    // Changes that overflow faster than a snapshot is taken would otherwise keep this going.
    const bool restarts =
        step.ok() && step->reset != Reset::kNone && gathered.reset != Reset::kNone;
    status = restarts && call.is_cancelled() ? absl::CancelledError("the call was cancelled")
                                             : step.status();
    if (!status.ok()) return false;
    if (step->reset != Reset::kNone) {
      gathered.reset = step->reset;
      positions.clear();
    }
    std::ranges::move(step->positions, std::back_inserter(positions));
    gathered.ends_snapshot = step->ends_snapshot;
    return gathered.reset != Reset::kNone && !gathered.ends_snapshot;
  });
  KVTIER_RETURN_IF_ERROR(status);
  gathered.positions = ParentsFirst(std::move(positions));
  return gathered;
}

}  // namespace

absl::Status ServeWatch(const Call& call, const v1::WatchRequest& request,
                        Writer<v1::WatchReply> write) {
  KVTIER_ASSIGN_OR_RETURN(const auto worker, WorkerOf(call, request.worker_token()));
  KVTIER_ASSIGN_OR_RETURN(const Digest space, NamespaceIdOf(request.namespace_id()));
  const WorkerStreams::Entry stream(worker->streams, call.interrupt);
  WatchId watch{};
  KVTIER_RETURN_IF_ERROR(call.driver.RunFor(*worker, [&](Cache& cache) -> absl::Status {
    KVTIER_ASSIGN_OR_RETURN(watch, cache.BeginWatch(worker->id, space));
    return absl::OkStatus();
  }));
  const absl::Cleanup end = [&] { call.driver.Run([&](Cache& cache) { cache.EndWatch(watch); }); };
  while (!call.is_cancelled()) {
    KVTIER_ASSIGN_OR_RETURN(const WatchStep step, NextToSend(call, *worker, space, watch));
    if (step.positions.empty() && !step.ends_snapshot) {
      std::this_thread::sleep_for(kWatchPollPeriod);
    } else if (!Send(step, write)) {
      break;
    }
  }
  return absl::CancelledError("the call was cancelled");
}

}  // namespace kvtier::daemon
