// Publish and Write: the two ways into the cache.
#include <cstring>

#include "base/errors.h"
#include "base/limits.h"
#include "daemon/rpc/calls.h"
#include "proto/convert.h"

namespace kvtier::daemon {
namespace {

// A little before the call's, so that the worker still learns what was stored.
Time HoldDeadline(const Call& call) {
  const Time now = Clock::now();
  if (call.deadline > now + kMaxHoldTime) return now + kMaxHoldTime;
  return call.deadline -
         std::min<Duration>((call.deadline - now) / 10, std::chrono::milliseconds(100));
}

absl::Status StartPublish(const Call& call, Transfer& transfer, PublishCall publish) {
  publish.deadline = HoldDeadline(call);
  SizingFacts facts;
  KVTIER_RETURN_IF_ERROR(call.driver.Start(transfer, [&](Cache& cache, TransferId id) {
    publish.transfer = id;
    facts = cache.SizingFactsOf(publish.worker, publish.chain.space);
    return cache.StartPublish(publish);
  }));
  call.driver.sizing().Published(facts, publish);
  return absl::OkStatus();
}

std::vector<PlacedNote> NotesOf(const google::protobuf::RepeatedPtrField<v1::Note>& notes) {
  std::vector<PlacedNote> placed;
  for (const v1::Note& note : notes) placed.push_back({note.position(), note.data()});
  return placed;
}

void Confirm(const Call& call, const Transfer& transfer) {
  call.driver.Run([&](Cache& cache) { cache.Confirm(transfer.id()); });
}

void Describe(const Call& call, Worker& worker, const PublishFinished& finished,
              const Transfer& transfer, v1::PublishResult& result) {
  for (const Outcome outcome : finished.outcomes) result.add_outcomes(ToProto(outcome));
  ToProto(transfer.timings(), *result.mutable_timings());
  result.set_dropped_segments(call.driver.TakeDrops(worker));
}

// The `data` of a Write stream's messages, as one run of bytes that is read front to back.
class InlineBytes {
 public:
  InlineBytes(Reader<v1::WriteRequest> read, std::string first,
              const std::vector<SegmentRef>& segments)
      : read_(read) {
    *message_.mutable_data() = std::move(first);
    starts_.emplace_back();
    for (const SegmentRef& segment : segments) starts_.push_back(starts_.back() + segment.size);
  }

  // Skips the segments that need no copy. Sets `busy` to the time spent copying, without waiting.
  absl::Status CopyInto(const Arena& arena, const CopySegments& order, Duration& busy) {
    for (const CopyItem& item : order.items) {
      absl::Status status = Take(starts_[item.request_index] - taken_, nullptr, busy);
      ExtentCursor(item.extents).Consume(item.size, [&](Extent piece) {
        if (status.ok()) status = Take(piece.size, arena.at(piece.offset), busy);
      });
      KVTIER_RETURN_IF_ERROR(status);
    }
    return absl::OkStatus();
  }

  // Skips what is left, and checks that the stream ends with the last segment.
  absl::Status ExpectEnd() {
    Duration unused{};
    KVTIER_RETURN_IF_ERROR(Take(starts_.back() - taken_, nullptr, unused));
    return HasMore()
               ? Invalid("data goes on after the {} bytes that the segments have", taken_.count())
               : absl::OkStatus();
  }

 private:
  absl::Status Take(Bytes size, std::byte* target, Duration& busy) {
    for (const Bytes end = taken_ + size; taken_ < end;) {
      if (!HasMore()) {
        return Invalid("data ended after {} bytes, but the segments have {}", taken_.count(),
                       starts_.back().count());
      }
      const size_t count = std::min(message_.data().size() - used_, (end - taken_).count());
      if (target != nullptr) {
        const Time start = Clock::now();
        std::memcpy(std::exchange(target, target + count), message_.data().data() + used_, count);
        busy += Clock::now() - start;
      }
      used_ += count;
      taken_ += Bytes(count);
    }
    return absl::OkStatus();
  }

  bool HasMore() {
    while (used_ == message_.data().size()) {
      used_ = 0;
      message_.Clear();
      if (!read_(message_)) return false;
    }
    return true;
  }

  Reader<v1::WriteRequest> read_;
  v1::WriteRequest message_;
  size_t used_ = 0;
  Bytes taken_;
  std::vector<Bytes> starts_;  // Of each segment, and the end of the last.
};

absl::StatusOr<std::vector<SegmentRef>> SegmentsOf(const v1::WriteBegin& begin) {
  std::vector<SegmentRef> segments;
  for (const v1::InlineSegment& segment : begin.segments()) {
    if (!segments.empty() && segment.position() < segments.back().position) {
      return Invalid("segments[{}]: position {} comes after {}; send them in order",
                     segments.size(), segment.position(), segments.back().position);
    }
    segments.push_back({segment.position(), segment.group(), Bytes(segment.size_bytes())});
  }
  return segments;
}

}  // namespace

absl::Status ServePublish(const Call& call, Reader<v1::PublishRequest> read,
                          Writer<v1::PublishReply> write, v1::PublishReply& last) {
  v1::PublishRequest first;
  if (!read(first) || !first.has_begin()) return Invalid("begin is missing from the first message");
  const v1::PublishBegin& begin = first.begin();
  KVTIER_ASSIGN_OR_RETURN(const auto worker, WorkerOf(call, begin.worker_token()));
  KVTIER_ASSIGN_OR_RETURN(const ChainRef chain, ChainOf(begin.chain()));
  KVTIER_ASSIGN_OR_RETURN(ResolvedPlacements resolved, Resolve(*worker, begin.placements()));
  if (!begin.after_event().empty()) return EventsAreRefused();
  if (begin.has_after())
    KVTIER_RETURN_IF_ERROR(AwaitFlag(call, *worker, resolved, begin.after(), [] {}));
  const WorkerStreams::Entry stream(worker->streams, call.interrupt);
  const Site site = SiteOf(resolved.placements);
  Transfer transfer(call.driver, {.worker = worker,
                                  .name = begin.transfer_id(),
                                  .placements = std::move(resolved.placements),
                                  .size = SizeOf(resolved.segments)});
  KVTIER_RETURN_IF_ERROR(StartPublish(call, transfer,
                                      {.worker = worker->id,
                                       .chain = chain,
                                       .shard = begin.shard(),
                                       .segments = std::move(resolved.segments),
                                       .site = site,
                                       .notes = NotesOf(begin.notes())}));
  while (true) {
    KVTIER_ASSIGN_OR_RETURN(const Transfer::Message message, Await(call, transfer));
    if (const auto* finished = std::get_if<PublishFinished>(&std::get<Event>(message))) {
      Describe(call, *worker, *finished, transfer, *last.mutable_result());
      if (call.remote != nullptr) call.remote->AfterPublish(*worker, chain);
      return Within("a GPU copy failed", transfer.device_error());
    }
    v1::PublishReply staged;
    staged.mutable_staged();
    if (v1::PublishRequest answer; write(staged) && read(answer) && answer.has_confirm()) {
      Confirm(call, transfer);
    } else {
      call.driver.Run([&](Cache& cache) { cache.Cancel(transfer.id()); });
    }
  }
}

absl::Status ServeWrite(const Call& call, Reader<v1::WriteRequest> read, v1::PublishResult& reply) {
  v1::WriteRequest first;
  if (!read(first) || !first.has_begin()) return Invalid("begin is missing from the first message");
  const v1::WriteBegin& begin = first.begin();
  KVTIER_ASSIGN_OR_RETURN(const auto worker, WorkerOf(call, begin.worker_token()));
  KVTIER_ASSIGN_OR_RETURN(const ChainRef chain, ChainOf(begin.chain()));
  KVTIER_ASSIGN_OR_RETURN(std::vector<SegmentRef> segments, SegmentsOf(begin));
  InlineBytes bytes(read, std::move(*first.mutable_data()), segments);
  const WorkerStreams::Entry stream(worker->streams, call.interrupt);
  Transfer transfer(call.driver,
                    {.worker = worker, .interrupt = call.interrupt, .size = SizeOf(segments)});
  KVTIER_RETURN_IF_ERROR(StartPublish(call, transfer,
                                      {.worker = worker->id,
                                       .chain = chain,
                                       .shard = begin.shard(),
                                       .segments = std::move(segments),
                                       .field = "segments",
                                       .notes = NotesOf(begin.notes())}));
  while (true) {
    KVTIER_ASSIGN_OR_RETURN(const Transfer::Message message, Await(call, transfer));
    if (const auto* copy = std::get_if<Transfer::OwnCopy>(&message)) {
      Duration busy{};
      const absl::Status copied = bytes.CopyInto(call.driver.arena(), copy->order, busy);
      call.driver.FinishOwnCopy(transfer, *copy, copied.ok() ? std::optional(busy) : std::nullopt);
      KVTIER_RETURN_IF_ERROR(copied);
    } else if (const auto* finished = std::get_if<PublishFinished>(&std::get<Event>(message))) {
      Describe(call, *worker, *finished, transfer, reply);
      if (call.remote != nullptr) call.remote->AfterPublish(*worker, chain);
      return absl::OkStatus();
    } else {
      if (std::get<PublishStaged>(std::get<Event>(message)).is_last)
        KVTIER_RETURN_IF_ERROR(bytes.ExpectEnd());
      Confirm(call, transfer);  // Bytes in a message cannot change behind the daemon's back.
    }
  }
}

}  // namespace kvtier::daemon
