#include "daemon/cache/namespaces.h"

#include "base/errors.h"
#include "base/limits.h"

namespace kvtier::daemon {
namespace {

absl::Status CheckKeys(KeySpan keys) {
  if (keys.key_bytes == 0 || keys.key_bytes > kMaxKeyBytes) {
    return Invalid("chain.key_bytes is {}; it must be 1 to {}", keys.key_bytes, kMaxKeyBytes);
  }
  if (keys.packed.size() % keys.key_bytes != 0) {
    return Invalid("chain.keys has {} bytes, which is not a multiple of key_bytes {}",
                   keys.packed.size(), keys.key_bytes);
  }
  if (keys.size() > kMaxKeysPerCall) {
    return Invalid("chain.keys has {} keys; the limit is {}, so use longer segments", keys.size(),
                   kMaxKeysPerCall);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Namespaces::Open(WorkerId worker, NamespaceRecord record) {
  const Digest digest = record.digest;
  if (!spaces_.contains(digest)) {
    if (spaces_.size() >= kMaxNamespaces) Sweep();
    if (spaces_.size() >= kMaxNamespaces) {
      return Error(Code::kResourceExhausted, "{} namespaces are open or stored, which is the limit",
                   kMaxNamespaces);
    }
    spaces_[digest] = std::make_unique<Namespace>(std::move(record), costs_);
  }
  Namespace* space = spaces_[digest].get();
  if (opened_[worker].emplace(digest, space).second) ++space->openers;
  return absl::OkStatus();
}

void Namespaces::ForgetWorker(WorkerId worker) {
  for (const auto& [digest, space] : opened_[worker]) --space->openers;
  opened_.erase(worker);
  Sweep();
}

absl::StatusOr<Namespace*> Namespaces::Resolve(WorkerId worker, const ChainRef& chain) const {
  KVTIER_RETURN_IF_ERROR(CheckKeys(chain.keys));
  if (const auto opened = opened_.find(worker); opened != opened_.end()) {
    if (const auto found = opened->second.find(chain.space); found != opened->second.end())
      return found->second;
  }
  return absl::NotFoundError("namespace_id is unknown; this worker must get it from OpenNamespace");
}

void Namespaces::Recover(const NamespaceRecord& record) {
  if (spaces_.contains(record.digest)) return;
  recovered_[record.row] =
      (spaces_[record.digest] = std::make_unique<Namespace>(record, costs_)).get();
}

Namespace* Namespaces::RecoveredAs(NamespaceRow row) const {
  const auto found = recovered_.find(row);
  return found == recovered_.end() ? nullptr : found->second;
}

void Namespaces::EndRecovery() {
  recovered_ = {};
  Sweep();
}

void Namespaces::Sweep() {
  absl::erase_if(spaces_, [](const auto& entry) {
    return entry.second->openers == 0 && entry.second->empty();
  });
}

}  // namespace kvtier::daemon
