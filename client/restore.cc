// Synchronous restores into private memory.
#include <deque>
#include <map>

#include "client/connection.h"
#include "client/segment_bytes.h"
#include "storage/copy/host_copy.h"

namespace kvtier {
namespace client {
namespace {

// Through staging, each byte is copied twice: by the daemon, and then here. The two copies overlap,
// and batches are small so that the first one's wait is short.
constexpr Bytes kRestoreBatch = MiB(8);
constexpr size_t kBatchesInFlight = 3;

// Puts the pieces that the daemon offers where the caller wants them, and ignores the others.
class TargetFiller {
 public:
  explicit TargetFiller(std::span<const Target> targets) : targets_(targets) {
    for (size_t i = 0; i < targets.size(); ++i) {
      missing_.emplace(std::pair(targets[i].position, targets[i].group), i);
      end_ = std::max(end_, targets[i].position + 1);
    }
  }

  bool done() const { return missing_.empty(); }
  uint32_t next_position() const { return missing_.begin()->first.first; }

  absl::Status Fill(uint32_t position, uint32_t group, Bytes segment_size, Bytes offset,
                    std::span<const std::byte> piece) {
    const auto [first, last] = missing_.equal_range({position, group});
    for (auto wanted = first; wanted != last; ++wanted) {
      const std::span<std::byte> target = targets_[wanted->second].bytes;
      if (target.size() != segment_size.count()) {
        return Invalid("targets[{}]: it has room for {} bytes, but the segment has {}",
                       wanted->second, target.size(), segment_size.count());
      }
      HostCopier(segment_size)
          .Copy(target.data() + offset.count(), piece.data(), Bytes(piece.size()));
    }
    if (offset + Bytes(piece.size()) == segment_size) missing_.erase(first, last);
    return absl::OkStatus();
  }

  absl::Status Fill(const View::Segment& segment) {
    Bytes size;
    for (const auto& piece : segment.pieces) size += Bytes(piece.size());
    Bytes offset;
    for (const auto& piece : segment.pieces) {
      KVTIER_RETURN_IF_ERROR(Fill(segment.position, segment.group, size, offset, piece));
      offset += Bytes(piece.size());
    }
    return absl::OkStatus();
  }

  // `last` is the daemon's word on all that it offered.
  absl::StatusOr<LoadResult> Result(const LoadResult& last) const {
    if (done()) return LoadResult{.valid_length = end_, .timings = last.timings};
    if (last.shortfall != Shortfall::kNone && last.valid_length <= next_position()) return last;
    const auto& [place, index] = *missing_.begin();
    return Error(Code::kOutOfRange, "targets[{}]: position {} of group {} is not in the lease",
                 index, place.first, place.second);
  }

 private:
  std::span<const Target> targets_;
  std::multimap<std::pair<uint32_t, uint32_t>, size_t> missing_;
  uint32_t end_ = 0;
};

absl::StatusOr<LoadResult> RestoreFromViews(Client& client, const Lease& lease,
                                            std::span<const Target> targets,
                                            const TransferOptions& options, Time deadline) {
  TargetFiller filler(targets);
  LoadResult last;
  for (uint32_t position = 0; !filler.done() && last.shortfall == Shortfall::kNone &&
                              filler.next_position() >= position &&
                              filler.next_position() < lease.length();) {
    View view =
        client.OpenView(lease, filler.next_position(), kStagingBatch, Until(options, deadline));
    KVTIER_RETURN_IF_ERROR(view.result().status);
    for (const View::Segment& segment : view.segments())
      KVTIER_RETURN_IF_ERROR(filler.Fill(segment));
    if (!view.Close(deadline - Clock::now()))
      return absl::AbortedError(
          "the lease ended, or the daemon stopped answering, during the restore");
    const Timings earlier = last.timings;
    last = view.result();
    last.timings.Add(earlier);
    position = view.end_position();
  }
  return filler.Result(last);
}

absl::StatusOr<LoadResult> RestoreThroughStaging(Client& client, Staging& staging,
                                                 const Lease& lease,
                                                 std::span<const Target> targets,
                                                 const TransferOptions& options, Time deadline) {
  const std::vector<size_t> order = ByPosition(targets);
  LoadResult last;
  std::deque<std::pair<StagedBatch, PendingLoad>> in_flight;
  for (std::span<const size_t> rest = order;
       (!rest.empty() || !in_flight.empty()) && last.shortfall == Shortfall::kNone;
       in_flight.pop_front()) {
    while (!rest.empty() && in_flight.size() < kBatchesInFlight) {
      KVTIER_ASSIGN_OR_RETURN(StagedBatch next, NextBatch(staging, targets, rest, kRestoreBatch));
      PendingLoad load = client.Load(lease, next.placements, Until(options, deadline));
      in_flight.emplace_back(std::move(next), std::move(load));
    }
    auto& [batch, load] = in_flight.front();
    const Timings earlier = last.timings;
    last = load.Wait();
    KVTIER_RETURN_IF_ERROR(last.status);
    last.timings.Add(earlier);
    for (size_t i = 0; i < batch.indices.size(); ++i) {
      const Target& target = targets[batch.indices[i]];
      const Bytes size(target.bytes.size());
      if (last.shortfall == Shortfall::kNone || target.position < last.valid_length)
        HostCopier(size).Copy(target.bytes.data(), batch.at(i), size);
    }
    staging.GiveBack(std::move(batch.area));
  }
  return last;
}

absl::StatusOr<LoadResult> ReadInline(const Session& session, const Lease& lease,
                                      std::span<const Target> targets, uint32_t shard,
                                      Time deadline) {
  TargetFiller filler(targets);
  v1::ReadRequest request;
  request.set_worker_token(session.token());
  request.set_lease(lease.token().id);
  request.set_shard(shard);
  request.set_first_position(filler.next_position());
  const std::unique_ptr<Stream> stream = session.channel().Open("/kvtier.v1.Cache/Read", deadline);
  stream->WriteLast(request);
  v1::ReadReply reply;
  while (stream->Read(reply) && !reply.has_result()) {
    if (filler.done()) return filler.Result({});  // The lease has more than was asked for.
    const v1::Chunk& chunk = reply.chunk();
    KVTIER_RETURN_IF_ERROR(filler.Fill(chunk.position(), chunk.group(),
                                       Bytes(chunk.segment_bytes()), Bytes(chunk.offset_bytes()),
                                       std::as_bytes(std::span(chunk.data()))));
  }
  const absl::Status status = stream->Finish();
  if (reply.has_result()) return filler.Result(FromProto(reply.result()));
  return status.ok() ? NoResult() : status;
}

LoadResult WithSession(
    Connection& connection, const Lease& lease, std::span<const Target> targets, Duration timeout,
    absl::FunctionRef<absl::StatusOr<LoadResult>(const Session&, Time)> restore) {
  const Time deadline = DeadlineAfter(timeout);
  const auto unchanged = [&](const absl::Status& status) {
    return LoadResult{.valid_length = lease.token().have, .status = status};
  };
  if (targets.empty()) return unchanged(lease.status());
  if (!lease.is_hit()) return unchanged(CheckIsHit(lease));
  const auto session = connection.Current(deadline);
  const absl::StatusOr<LoadResult> result =
      session.ok() ? restore(**session, deadline) : session.status();
  return result.ok() ? *result : unchanged(result.status());
}

}  // namespace
}  // namespace client

LoadResult Client::Restore(const Lease& lease, std::span<const Target> targets,
                           const TransferOptions& options) {
  return client::WithSession(
      *connection_, lease, targets, options.timeout,
      [&](const client::Session& session, Time deadline) {
        // A view of segments on the SSD would keep RAM from other restores until it is closed.
        return session.has_arena_view() && lease.hit().PositionsIn(Tier::kSsd) == 0
                   ? client::RestoreFromViews(*this, lease, targets, options, deadline)
                   : client::RestoreThroughStaging(*this, *staging_, lease, targets, options,
                                                   deadline);
      });
}

LoadResult Client::Read(const Lease& lease, std::span<const Target> targets,
                        const TransferOptions& options) {
  return client::WithSession(*connection_, lease, targets, options.timeout,
                             [&](const client::Session& session, Time deadline) {
                               return client::ReadInline(session, lease, targets, options.shard,
                                                         deadline);
                             });
}

}  // namespace kvtier
