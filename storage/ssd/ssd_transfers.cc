// The part of SsdStore that moves segments: checksum, codec and I/O.
#include <cstring>

#include "storage/ssd/checksum.h"
#include "storage/ssd/codec.h"
#include "storage/ssd/ssd_store.h"

namespace kvtier {
namespace {

using Pause = absl::FunctionRef<void()>;

// Times a pass over a segment's memory. It gives way to more urgent work as it goes, so a warm hit
// never waits for a whole segment.
void Pass(ThreadPool& cpu, ThreadPool::Priority priority, Flow flow, Phase phase, Timings& timings,
          absl::FunctionRef<void(Pause)> work) {
  const Time start = Clock::now();
  Duration away{};
  work([&] { away += cpu.GiveWay(priority, flow); });
  timings.Add(phase, Clock::now() - start - away);
}

// Whatever no phase has claimed was spent in a queue. Two phases ran at once for `overlap`.
void AddQueueTime(Timings& timings, Time ordered, Duration overlap = {}) {
  Duration busy{};
  for (const Phase phase :
       {Phase::kRead, Phase::kWrite, Phase::kVerify, Phase::kEncode, Phase::kDecode})
    busy += timings[phase].value_or(Duration());
  timings.Add(Phase::kQueue, Clock::now() - ordered - busy + overlap);
}

}  // namespace

void SsdStore::Read(SegmentIo io, uint64_t checksum, Done done) {
  const Bytes stored = TotalSize(io.on_disk);
  const std::vector<IoPiece> pieces = data_->Pieces(
      io.on_disk, memory_, PartOf(io.in_memory, TotalSize(io.in_memory) - stored, stored));
  ThreadPool& cpu = cpu_.Near(io.in_memory);
  const Charge charge{io.flow, io.identity.size};
  auto finish = [this, io = std::move(io), checksum, stored, ordered = Clock::now(),
                 done = std::move(done)](const IoResult& read) mutable {
    SegmentIoResult result{read.status, checksum, stored};
    result.timings.Add(Phase::kRead, read.finished - read.started);
    if (read.status.ok()) result.status = DecodeAndVerify(io, checksum, result.timings);
    AddQueueTime(result.timings, ordered);
    done(result);
  };
  scheduler_.Enqueue(
      IoOp::kRead, pieces,
      [&cpu, charge, finish = std::move(finish)](IoResult read) mutable {
        cpu.Post([finish = std::move(finish), read = std::move(read)]() mutable { finish(read); },
                 ThreadPool::Priority::kVerify, charge);
      },
      charge.flow);
}

// The checksum is of the decoded bytes, so it covers the codec too.
absl::Status SsdStore::DecodeAndVerify(const SegmentIo& io, uint64_t checksum, Timings& timings) {
  constexpr auto kPriority = ThreadPool::Priority::kVerify;
  ThreadPool& cpu = cpu_.Near(io.in_memory);
  absl::Status status;
  if (const Bytes stored = TotalSize(io.on_disk); stored < TotalSize(io.in_memory)) {
    Pass(cpu, kPriority, io.flow, Phase::kDecode, timings,
         [&](Pause pause) { status = Decode(memory_, io.in_memory, stored, pause); });
    if (!status.ok()) return status;
  }
  Pass(cpu, kPriority, io.flow, Phase::kVerify, timings, [&](Pause pause) {
    if (SegmentChecksum(manifest().store_id, io.identity, memory_, io.in_memory, pause) != checksum)
      status = absl::DataLossError("its checksum does not match");
  });
  return status;
}

void SsdStore::Write(SegmentIo io, Done done) {
  const Time ordered = Clock::now();
  // The rest of the last page still holds whichever tenant's segment lay there before.
  const Bytes padding = TotalSize(io.in_memory) - io.identity.size;
  std::memset(memory_ + (io.in_memory.back().end() - padding).count(), 0, padding.count());
  if (data_->AreAllocated(io.on_disk)) return StartWrite(std::move(io), ordered, std::move(done));
  grower_.Post([this, io = std::move(io), ordered, done = std::move(done)]() mutable {
    if (absl::Status room = data_->Reserve(io.on_disk, Bytes(unallocated_in_flight_)); !room.ok())
      return done({std::move(room)});
    const uint64_t size = TotalSize(io.on_disk).count();
    unallocated_in_flight_ += size;
    StartWrite(std::move(io), ordered,
               [this, size, done = std::move(done)](const SegmentIoResult& result) mutable {
                 unallocated_in_flight_ -= size;
                 done(result);
               });
    Dispatch();
  });
}

// A write has two halves, one at the disk and one on a CPU, and ends with the later of them. The
// disk needs no checksum, so unless there is a codec it does not wait for a free CPU.
struct SsdStore::RunningWrite {
  void EndHalf() {
    if (--halves_left > 0) return;
    result.status = written.status;
    result.timings.Add(Phase::kWrite, written.finished - written.started);
    const Duration shorter_half =
        std::min(*result.timings[Phase::kWrite], *result.timings[Phase::kVerify]);
    AddQueueTime(result.timings, ordered,
                 result.timings[Phase::kEncode] ? Duration() : shorter_half);
    encoded.reset();  // Before `done` lets the next write begin.
    done(result);
  }

  const SegmentIo io;
  const Time ordered;
  Done done;
  SegmentIoResult result;
  std::optional<EncodedSegment> encoded;
  IoResult written;
  std::atomic<int> halves_left = 2;
};

void SsdStore::StartWrite(SegmentIo io, Time ordered, Done done) {
  constexpr auto kPriority = ThreadPool::Priority::kBackground;
  ThreadPool& cpu = cpu_.Near(io.in_memory);
  const std::shared_ptr<RunningWrite> write(
      new RunningWrite{std::move(io), ordered, std::move(done)});
  if (config_.codec == SsdCodec::kNone) Enqueue(write);
  auto task = [this, &cpu, write] {
    const ExtentList& in_memory = write->io.in_memory;
    Pass(cpu, kPriority, write->io.flow, Phase::kVerify, write->result.timings, [&](Pause pause) {
      write->result.checksum =
          SegmentChecksum(manifest().store_id, write->io.identity, memory_, in_memory, pause);
    });
    if (config_.codec == SsdCodec::kZstd) {
      Pass(cpu, kPriority, write->io.flow, Phase::kEncode, write->result.timings,
           [&](Pause pause) { write->encoded = Encode(memory_, in_memory, pause); });
      Enqueue(write);
      Dispatch();
    }
    write->EndHalf();
  };
  cpu.Post(std::move(task), kPriority, {write->io.flow, write->io.identity.size});
}

void SsdStore::Enqueue(const std::shared_ptr<RunningWrite>& write) {
  const SegmentIo& io = write->io;
  const Bytes stored = write->encoded ? write->encoded->size : TotalSize(io.on_disk);
  write->result.stored = stored;
  scheduler_.Enqueue(
      IoOp::kWrite,
      write->encoded ? data_->Pieces(PartOf(io.on_disk, {}, stored), write->encoded->data.get(),
                                     {{{}, stored}})
                     : data_->Pieces(io.on_disk, memory_, io.in_memory),
      [write](IoResult written) {
        write->written = std::move(written);
        write->EndHalf();
      },
      io.flow);
}

}  // namespace kvtier
