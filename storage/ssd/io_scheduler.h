#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "base/fair_queue.h"
#include "base/mutex.h"
#include "storage/ssd/io_backend.h"
#include "storage/ssd/queue_depth.h"
#include "storage/ssd/ssd_activity.h"

namespace kvtier {

inline constexpr Bytes kMaxIoSize = MiB(1);

// At most kMaxIoSize bytes, contiguous in the file and in memory.
struct IoPiece {
  int fd;
  Bytes offset;
  std::span<std::byte> memory;
};

struct IoResult {
  // kDataLoss if the file ends before the bytes do.
  absl::Status status;
  Time started;  // When the first piece went to the device.
  Time finished;
};

// Keeps the device's queue full but short. Pieces that follow each other in a file become one
// call, short and refused transfers are continued, and writes all but stop while any read waits.
//
// Tenants take turns; see FairQueue. A call that is at the device cannot be overtaken, so while
// another tenant reads now and then, the busiest tenant keeps only a small part of the queue full.
//
// Thread-safe. Must outlive its transfers.
class IoScheduler {
 public:
  using Done = absl::AnyInvocable<void(IoResult)>;

  explicit IoScheduler(IoBackend& backend) : backend_(backend) {}

  void SetDepth(const QueueDepth& depth);
  // Nothing starts before Dispatch, so that the transfers of one batch can merge.
  void Enqueue(IoOp op, std::span<const IoPiece> pieces, Done done, Flow flow = {});
  void Dispatch();

  // Fills in the reads, the writes and the busy time.
  SsdActivity activity() const;

 private:
  struct Transfer {
    size_t pieces_left;
    Done done;
    Flow flow;
    IoResult result;
  };
  struct Queued {
    IoPiece piece;
    std::shared_ptr<Transfer> transfer;
    int refusals = 0;  // With EAGAIN.
  };
  struct Lane {
    FairQueue<Queued> waiting;
    size_t in_flight = 0;
    Bytes bytes_in_flight;
  };

  struct Reader {
    uint16_t flow = 0;
    Time last_read = Time::min();
  };

  bool idle() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return lanes_[0].in_flight + lanes_[1].in_flight == 0;
  }
  bool HasRoom(IoOp op) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  IoCall TakeCall(IoOp op) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Complete(IoOp op, std::vector<Queued> merged, int64_t result);

  IoBackend& backend_;
  mutable Mutex mutex_;
  QueueDepth depth_ ABSL_GUARDED_BY(mutex_);
  SsdActivity activity_ ABSL_GUARDED_BY(mutex_);
  Time busy_since_ ABSL_GUARDED_BY(mutex_);
  std::array<Lane, 2> lanes_ ABSL_GUARDED_BY(mutex_);      // By IoOp.
  std::array<Reader, 2> readers_ ABSL_GUARDED_BY(mutex_);  // The latest flow, and the one before.
};

}  // namespace kvtier
