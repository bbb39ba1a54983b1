#include "storage/ssd/io_scheduler.h"

#include "base/enum_array.h"
#include "base/errors.h"

namespace kvtier {
namespace {

// Not zero, so that a steady stream of reads cannot starve the write-behind.
constexpr size_t kWriteDepthBesideReads = 2;
// EAGAIN says nothing against the disk, unless even blocking calls keep giving it.
constexpr int kMostRefusals = 8;

absl::Status FailureOf(IoOp op, int64_t result) {
  if (result > 0 || result == -EINTR) return absl::OkStatus();
  if (result < 0) {
    return SystemError(static_cast<int>(-result), "cannot {} the data file",
                       op == IoOp::kRead ? "read" : "write");
  }
  return absl::DataLossError("the data file ends early");
}

}  // namespace

void IoScheduler::Enqueue(IoOp op, std::span<const IoPiece> pieces, Done done) {
  const auto transfer = std::make_shared<Transfer>(Transfer{pieces.size(), std::move(done)});
  const Lock lock(mutex_);
  for (const IoPiece& piece : pieces) lanes_[Index(op)].waiting.push_back({piece, transfer});
}

void IoScheduler::SetDepth(const QueueDepth& depth) {
  const Lock lock(mutex_);
  depth_ = depth;
}

void IoScheduler::Dispatch() {
  const Lock lock(mutex_);
  for (const IoOp op : {IoOp::kRead, IoOp::kWrite}) {
    const Lane& lane = lanes_[Index(op)];
    const bool gives_way = op == IoOp::kWrite && lanes_[Index(IoOp::kRead)].in_flight > 0;
    while (!lane.waiting.empty() && lane.bytes_in_flight < depth_.bytes &&
           lane.in_flight < (gives_way ? kWriteDepthBesideReads : depth_.calls))
      backend_.Start(TakeCall(op));
  }
}

SsdActivity IoScheduler::activity() const {
  const Lock lock(mutex_);
  SsdActivity activity = activity_;
  if (!idle()) activity.busy += Clock::now() - busy_since_;
  return activity;
}

IoCall IoScheduler::TakeCall(IoOp op) {
  Lane& lane = lanes_[Index(op)];
  IoCall call{op, lane.waiting.front().piece.fd, lane.waiting.front().piece.offset};
  std::vector<Queued> merged;
  const Time now = Clock::now();
  for (Bytes size; !lane.waiting.empty(); lane.waiting.pop_front()) {
    Queued& next = lane.waiting.front();
    const bool follows = next.piece.fd == call.fd && next.piece.offset == call.offset + size;
    size += Bytes(next.piece.memory.size());
    if (!follows || size > kMaxIoSize) break;
    if (next.transfer->result.started == Time()) next.transfer->result.started = now;
    call.memory.push_back({next.piece.memory.data(), next.piece.memory.size()});
    lane.bytes_in_flight += Bytes(next.piece.memory.size());
    call.must_block = call.must_block || next.refusals > 0;
    merged.push_back(std::move(next));
  }
  call.done = [this, op, merged = std::move(merged)](int64_t result) mutable {
    Complete(op, std::move(merged), result);
  };
  if (idle()) busy_since_ = now;
  ++(op == IoOp::kRead ? activity_.reads : activity_.writes);
  ++lane.in_flight;
  return call;
}

void IoScheduler::Complete(IoOp op, std::vector<Queued> merged, int64_t result) {
  const absl::Status failure = FailureOf(op, result);
  size_t transferred = std::max<int64_t>(result, 0);
  std::vector<std::shared_ptr<Transfer>> finished;
  {
    const Lock lock(mutex_);
    Lane& lane = lanes_[Index(op)];
    --lane.in_flight;
    if (idle()) activity_.busy += Clock::now() - busy_since_;
    ptrdiff_t requeued = 0;
    for (Queued& queued : merged) {
      IoPiece& piece = queued.piece;
      lane.bytes_in_flight -= Bytes(piece.memory.size());
      const size_t covered = std::min(transferred, piece.memory.size());
      transferred -= covered;
      const bool try_again = result == -EAGAIN && ++queued.refusals < kMostRefusals;
      if (try_again || (failure.ok() && covered < piece.memory.size())) {
        piece = {piece.fd, piece.offset + Bytes(covered), piece.memory.subspan(covered)};
        lane.waiting.insert(lane.waiting.begin() + requeued++, std::move(queued));
        continue;
      }
      queued.transfer->result.status.Update(failure);
      if (--queued.transfer->pieces_left == 0) finished.push_back(std::move(queued.transfer));
    }
  }
  Dispatch();
  for (std::shared_ptr<Transfer>& transfer : finished) {
    transfer->result.finished = Clock::now();
    backend_.AfterStarts(
        [transfer = std::move(transfer)] { transfer->done(std::move(transfer->result)); });
  }
}

}  // namespace kvtier
