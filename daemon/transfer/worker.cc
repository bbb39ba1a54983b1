#include "daemon/transfer/worker.h"

#include "base/errors.h"
#include "base/limits.h"
#include "base/size_text.h"

namespace kvtier::daemon {

absl::Status WorkerTransfers::Admit(uint64_t name, Bytes size) const {
  if (size > kMaxQueuedBytesPerWorker - queued_) {
    return Error(Code::kResourceExhausted,
                 "this worker has {} in running transfers and asks for {} more; the limit is {}",
                 FormatSize(queued_), FormatSize(size), FormatSize(kMaxQueuedBytesPerWorker));
  }
  if (size_ >= kMaxTransfersPerWorker) {
    return Error(Code::kResourceExhausted,
                 "this worker has {} transfers running, which is the limit",
                 kMaxTransfersPerWorker);
  }
  if (name == 0) return absl::OkStatus();
  if (name <= cancelled_up_to_ || cancelled_.contains(name))
    return Error(Code::kCancelled, "transfer_id {} has been cancelled", name);
  if (named_.contains(name))
    return Invalid("transfer_id {} is already running; count the ids up", name);
  return absl::OkStatus();
}

void WorkerTransfers::Add(uint64_t name, TransferId id, Bytes size) {
  queued_ += size;
  ++size_;
  if (name != 0) named_.emplace(name, id);
}

void WorkerTransfers::Remove(uint64_t name, Bytes size) {
  queued_ -= size;
  --size_;
  named_.erase(name);
}

std::optional<TransferId> WorkerTransfers::Cancel(uint64_t name) {
  if (name > cancelled_up_to_) cancelled_.insert(name);
  if (cancelled_.size() > kMaxTransfersPerWorker)
    cancelled_up_to_ = cancelled_.extract(cancelled_.begin()).value();
  const auto found = named_.find(name);
  return found == named_.end() ? std::nullopt : std::optional(found->second);
}

WorkerStreams::Entry::Entry(WorkerStreams& streams, const std::function<void()>& interrupt)
    : streams_(streams), interrupt_(interrupt) {
  const Lock lock(streams_.mutex_);
  streams_.open_.insert(&interrupt_);
  if (streams_.interrupted_) interrupt_();
}

WorkerStreams::Entry::~Entry() {
  const Lock lock(streams_.mutex_);
  streams_.open_.erase(&interrupt_);
}

void WorkerStreams::InterruptAll() {
  const Lock lock(mutex_);
  interrupted_ = true;
  for (const std::function<void()>* interrupt : open_) (*interrupt)();
}

}  // namespace kvtier::daemon
