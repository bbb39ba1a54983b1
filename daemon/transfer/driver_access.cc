// The part of Driver that keeps workers to their tenants.
#include "daemon/transfer/driver.h"

namespace kvtier::daemon {

void Driver::SetBindings(Bindings bindings) {
  const Lock lock(mutex_);
  if (bindings_ && *bindings_ == bindings) return;
  has_bindings_ = !bindings.empty();
  bindings_ = std::make_shared<Bindings>(std::move(bindings));
  for (const auto& [token, worker] : workers_) {
    if (worker->is_internal) continue;
    std::vector<Digest> forbidden;
    for (const NamespaceRecord* record : cache_->OpenedBy(worker->id)) {
      if (!bindings_->Check(worker->peer, record->tenant.value_or("")).ok())
        forbidden.push_back(record->digest);
    }
    for (const Digest& space : forbidden) cache_->CloseNamespace(worker->id, space);
    // Its client then attaches anew, learns why, and finds out by itself when access is back.
    if (!forbidden.empty()) worker->streams.InterruptAll();
  }
}

std::shared_ptr<const Bindings> Driver::bindings() const {
  const Lock lock(mutex_);
  return bindings_;
}

absl::Status Driver::CheckCaller(std::string_view token,
                                 absl::FunctionRef<std::optional<Peer>()> caller) const {
  if (!has_bindings_) return absl::OkStatus();
  const absl::StatusOr<std::shared_ptr<Worker>> worker = FindWorker(token);
  return !worker.ok() || bindings()->HaveSameRights((*worker)->peer, caller())
             ? absl::OkStatus()
             : absl::PermissionDeniedError(
                   "worker_token belongs to a process with other tenants; call Attach from this "
                   "one");
}

absl::Status Driver::CheckLease(const Worker& worker, LeaseId lease) const {
  if (!has_bindings_) return absl::OkStatus();
  const Lock lock(mutex_);
  const NamespaceRecord* record = cache_->RecordOf(lease);
  return record == nullptr ? absl::OkStatus()
                           : bindings_->Check(worker.peer, record->tenant.value_or(""));
}

}  // namespace kvtier::daemon
