// The part of SsdStore that moves segments: checksum, codec and I/O.
#include "storage/ssd/checksum.h"
#include "storage/ssd/codec.h"
#include "storage/ssd/ssd_store.h"

namespace kvtier {
namespace {

using Pause = absl::FunctionRef<void()>;

// Times a pass over a segment's memory. It gives way to more urgent work as it goes, so a warm hit
// never waits for a whole segment.
void Pass(ThreadPool& cpu, ThreadPool::Priority priority, Phase phase, Timings& timings,
          absl::FunctionRef<void(Pause)> work) {
  const Time start = Clock::now();
  Duration away{};
  work([&] { away += cpu.GiveWay(priority); });
  timings.Add(phase, Clock::now() - start - away);
}

// Whatever no phase has claimed was spent in a queue.
void AddQueueTime(Timings& timings, Time ordered) {
  Duration busy{};
  for (const Phase phase :
       {Phase::kRead, Phase::kWrite, Phase::kVerify, Phase::kEncode, Phase::kDecode})
    busy += timings[phase].value_or(Duration());
  timings.Add(Phase::kQueue, Clock::now() - ordered - busy);
}

}  // namespace

void SsdStore::Read(SegmentIo io, uint64_t checksum, Done done) {
  const Bytes stored = TotalSize(io.on_disk);
  const std::vector<IoPiece> pieces = data_->Pieces(
      io.on_disk, memory_, PartOf(io.in_memory, TotalSize(io.in_memory) - stored, stored));
  auto finish = [this, io = std::move(io), checksum, stored, ordered = Clock::now(),
                 done = std::move(done)](const IoResult& read) mutable {
    SegmentIoResult result{read.status, checksum, stored};
    result.timings.Add(Phase::kRead, read.finished - read.started);
    if (read.status.ok()) result.status = DecodeAndVerify(io, checksum, result.timings);
    AddQueueTime(result.timings, ordered);
    done(result);
  };
  scheduler_.Enqueue(
      IoOp::kRead, pieces, [this, finish = std::move(finish)](IoResult read) mutable {
        cpu_.Post([finish = std::move(finish), read = std::move(read)]() mutable { finish(read); },
                  ThreadPool::Priority::kVerify);
      });
}

// The checksum is of the decoded bytes, so it covers the codec too.
absl::Status SsdStore::DecodeAndVerify(const SegmentIo& io, uint64_t checksum, Timings& timings) {
  constexpr auto kPriority = ThreadPool::Priority::kVerify;
  absl::Status status;
  if (const Bytes stored = TotalSize(io.on_disk); stored < TotalSize(io.in_memory)) {
    Pass(cpu_, kPriority, Phase::kDecode, timings,
         [&](Pause pause) { status = Decode(memory_, io.in_memory, stored, pause); });
    if (!status.ok()) return status;
  }
  Pass(cpu_, kPriority, Phase::kVerify, timings, [&](Pause pause) {
    if (SegmentChecksum(manifest().store_id, io.identity, memory_, io.in_memory, pause) != checksum)
      status = absl::DataLossError("its checksum does not match");
  });
  return status;
}

void SsdStore::Write(SegmentIo io, Done done) {
  const Time ordered = Clock::now();
  if (data_->AreAllocated(io.on_disk))
    return PrepareAndWrite(std::move(io), ordered, std::move(done));
  grower_.Post([this, io = std::move(io), ordered, done = std::move(done)]() mutable {
    if (absl::Status room = data_->Reserve(io.on_disk, Bytes(unallocated_in_flight_)); !room.ok())
      return done({std::move(room)});
    const uint64_t size = TotalSize(io.on_disk).count();
    unallocated_in_flight_ += size;
    PrepareAndWrite(std::move(io), ordered,
                    [this, size, done = std::move(done)](const SegmentIoResult& result) mutable {
                      unallocated_in_flight_ -= size;
                      done(result);
                    });
  });
}

void SsdStore::PrepareAndWrite(SegmentIo io, Time ordered, Done done) {
  constexpr auto kPriority = ThreadPool::Priority::kBackground;
  auto task = [this, io = std::move(io), ordered, done = std::move(done)]() mutable {
    SegmentIoResult result;
    Pass(cpu_, kPriority, Phase::kVerify, result.timings, [&](Pause pause) {
      result.checksum =
          SegmentChecksum(manifest().store_id, io.identity, memory_, io.in_memory, pause);
    });
    std::optional<EncodedSegment> encoded;
    if (config_.codec == SsdCodec::kZstd) {
      Pass(cpu_, kPriority, Phase::kEncode, result.timings,
           [&](Pause pause) { encoded = Encode(memory_, io.in_memory, pause); });
    }
    result.stored = encoded ? encoded->size : TotalSize(io.on_disk);
    const std::vector<IoPiece> pieces =
        encoded ? data_->Pieces(PartOf(io.on_disk, {}, result.stored), encoded->data.get(),
                                {{{}, result.stored}})
                : data_->Pieces(io.on_disk, memory_, io.in_memory);
    scheduler_.Enqueue(IoOp::kWrite, pieces,
                       [result, ordered, encoded = std::move(encoded),
                        done = std::move(done)](const IoResult& written) mutable {
                         encoded.reset();  // Before `done` lets the next write begin.
                         result.status = written.status;
                         result.timings.Add(Phase::kWrite, written.finished - written.started);
                         AddQueueTime(result.timings, ordered);
                         done(result);
                       });
    scheduler_.Dispatch();
  };
  cpu_.Post(std::move(task), kPriority);
}

}  // namespace kvtier
