#include "daemon/transfer/worker.h"

#include "base/errors.h"
#include "base/limits.h"

namespace kvtier::daemon {

absl::Status WorkerTransfers::Admit(uint64_t name) const {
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

void WorkerTransfers::Add(uint64_t name, TransferId id) {
  ++size_;
  if (name != 0) named_.emplace(name, id);
}

void WorkerTransfers::Remove(uint64_t name) {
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

}  // namespace kvtier::daemon
