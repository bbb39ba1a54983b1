#include "storage/ssd/io_scheduler.h"

#include "base/enum_array.h"
#include "base/errors.h"

namespace kvtier {
namespace {

// Not zero, so that a steady stream of reads cannot starve the write-behind.
constexpr size_t kWriteDepthBesideReads = 2;
// The busiest tenant gets this part of the depth, for so long after another tenant's read.
constexpr size_t kDepthDivisorWhenShared = 8;
constexpr std::chrono::seconds kTimeShared{30};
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

void IoScheduler::Enqueue(IoOp op, std::span<const IoPiece> pieces, Done done, Flow flow) {
  const auto transfer = std::make_shared<Transfer>(Transfer{pieces.size(), std::move(done), flow});
  const Lock lock(mutex_);
  for (const IoPiece& piece : pieces)
    lanes_[Index(op)].waiting.Push({piece, transfer}, {flow, Bytes(piece.memory.size())});
  if (op != IoOp::kRead || flow.id == kUpkeepFlow.id) return;
  if (readers_[0].flow != flow.id) readers_[1] = readers_[0];
  readers_[0] = {flow.id, Clock::now()};
}

void IoScheduler::SetDepth(const QueueDepth& depth) {
  const Lock lock(mutex_);
  depth_ = depth;
}

void IoScheduler::Dispatch() {
  const Lock lock(mutex_);
  for (const IoOp op : {IoOp::kRead, IoOp::kWrite}) {
    while (!lanes_[Index(op)].waiting.empty() && HasRoom(op)) backend_.Start(TakeCall(op));
  }
}

bool IoScheduler::HasRoom(IoOp op) const {
  const Lane& lane = lanes_[Index(op)];
  const Reader& other = readers_[readers_[0].flow == lane.waiting.front_flow() ? 1 : 0];
  const bool holds_back = (op == IoOp::kWrite || lane.waiting.FrontIsBusiest()) &&
                          other.last_read + kTimeShared > Clock::now();
  const size_t divisor = holds_back ? kDepthDivisorWhenShared : 1;
  const bool gives_way = op == IoOp::kWrite && lanes_[Index(IoOp::kRead)].in_flight > 0;
  return lane.bytes_in_flight * divisor < depth_.bytes &&
         (gives_way ? lane.in_flight < kWriteDepthBesideReads
                    : lane.in_flight * divisor < depth_.calls);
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
  for (Bytes size; !lane.waiting.empty();) {
    const Queued& next = lane.waiting.front();
    const bool follows = next.piece.fd == call.fd && next.piece.offset == call.offset + size;
    size += Bytes(next.piece.memory.size());
    if (!follows || size > kMaxIoSize) break;
    if (next.transfer->result.started == Time()) next.transfer->result.started = now;
    call.memory.push_back({next.piece.memory.data(), next.piece.memory.size()});
    lane.bytes_in_flight += Bytes(next.piece.memory.size());
    call.must_block = call.must_block || next.refusals > 0;
    merged.push_back(lane.waiting.Pop());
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
    std::vector<Queued> unfinished;
    for (Queued& queued : merged) {
      IoPiece& piece = queued.piece;
      lane.bytes_in_flight -= Bytes(piece.memory.size());
      const size_t covered = std::min(transferred, piece.memory.size());
      transferred -= covered;
      const bool try_again = result == -EAGAIN && ++queued.refusals < kMostRefusals;
      if (try_again || (failure.ok() && covered < piece.memory.size())) {
        piece = {piece.fd, piece.offset + Bytes(covered), piece.memory.subspan(covered)};
        unfinished.push_back(std::move(queued));
        continue;
      }
      queued.transfer->result.status.Update(failure);
      if (--queued.transfer->pieces_left == 0) finished.push_back(std::move(queued.transfer));
    }
    for (; !unfinished.empty(); unfinished.pop_back())
      lane.waiting.PutBack(unfinished.back(), unfinished.back().transfer->flow);
  }
  Dispatch();
  for (std::shared_ptr<Transfer>& transfer : finished) {
    transfer->result.finished = Clock::now();
    backend_.AfterStarts(
        [transfer = std::move(transfer)] { transfer->done(std::move(transfer->result)); });
  }
}

}  // namespace kvtier
