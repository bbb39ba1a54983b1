#include "daemon/cache/namespaces.h"

#include <algorithm>
#include <set>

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

// A tenant with a reserve could fill the table too, so the reserve covers only so many namespaces.
bool IsReserved(const Namespace& space) {
  constexpr size_t kMostReserved = 64;
  const Tenant& tenant = space.tenant();
  return tenant.quota.ram.reserve + tenant.quota.ssd.reserve > Bytes(0) &&
         tenant.spaces.size() <= kMostReserved;
}

}  // namespace

absl::Status Invalidated() {
  return absl::FailedPreconditionError(
      "the model has been invalidated; once the new weights are loaded, open the namespace anew");
}

absl::Status Namespaces::Open(WorkerId worker, const NamespaceRecord& record,
                              absl::FunctionRef<void(const Namespace&)> evict) {
  const Digest digest = record.digest;
  auto& opened = opened_[worker];
  if (opened.size() >= kMaxNamespacesPerWorker && !opened.contains(digest)) {
    return Error(Code::kResourceExhausted,
                 "this worker has {} namespaces open, which is the limit; close some",
                 kMaxNamespacesPerWorker);
  }
  if (!spaces_.contains(digest)) {
    if (spaces_.size() >= kMaxNamespaces) MakeRoom(evict);
    if (spaces_.size() >= kMaxNamespaces) {
      return Error(Code::kResourceExhausted,
                   "{} namespaces are open, pinned or in use, which is the limit", kMaxNamespaces);
    }
    spaces_[digest] = std::make_unique<Namespace>(record, context_);
  }
  Namespace* space = spaces_[digest].get();
  Complete(*space, record);
  if (std::exchange(opened[digest], space) == nullptr) ++space->openers;
  return absl::OkStatus();
}

// An index of an older format lacks the tenant or the fields.
void Namespaces::Complete(Namespace& space, const NamespaceRecord& record) {
  if (space.record.fields.empty()) space.record.fields = record.fields;
  if (space.record.tenant || !record.tenant) return;
  inventory_.SetTenant(space, *record.tenant);
  // Only the empty successor of a namespace of unknown tenant can have another generation.
  if (space.empty()) space.record.generation = record.generation;
}

void Namespaces::MakeRoom(absl::FunctionRef<void(const Namespace&)> evict) {
  // Some room beyond one, so that the search is shared among many calls.
  constexpr size_t kWanted = kMaxNamespaces - kMaxNamespaces / 64;
  Sweep();
  std::vector<Namespace*> unused;
  for (const auto& [digest, space] : spaces_) {
    if (space->openers == 0 && !IsReserved(*space)) unused.push_back(space.get());
  }
  std::ranges::sort(unused, {}, [](const Namespace* space) {
    return std::pair(-std::ssize(space->tenant().spaces), space->closed_at);
  });
  for (Namespace* space : unused) {
    if (spaces_.size() <= kWanted) return;
    evict(*space);
    if (space->empty()) {
      spaces_.erase(Digest(space->record.digest));
    } else {
      space->closed_at = ++closings_;
    }
  }
}

void Namespaces::Leave(Namespace* space) {
  if (space == nullptr) return;
  space->closed_at = ++closings_;
  if (--space->openers == 0 && space->empty()) spaces_.erase(Digest(space->record.digest));
}

void Namespaces::Close(WorkerId worker, const Digest& digest) {
  if (const auto closed = opened_[worker].extract(digest)) Leave(closed.mapped());
}

void Namespaces::ForgetWorker(WorkerId worker) {
  for (const auto& [digest, space] : opened_[worker]) Leave(space);
  opened_.erase(worker);
  Sweep();
}

absl::StatusOr<Namespace*> Namespaces::Resolve(WorkerId worker, const ChainRef& chain) const {
  KVTIER_RETURN_IF_ERROR(CheckKeys(chain.keys));
  if (const auto opened = opened_.find(worker); opened != opened_.end()) {
    if (const auto found = opened->second.find(chain.space); found != opened->second.end()) {
      Namespace* space = found->second;
      if (space != nullptr &&
          (!chain.generation || *chain.generation >= InvalidationsIn(space->record.generation)))
        return space;
      return Invalidated();
    }
  }
  return absl::NotFoundError("namespace_id is unknown; this worker must get it from OpenNamespace");
}

void Namespaces::Outdate(GenerationOf generation_of) {
  for (const std::unique_ptr<Namespace>& space : outdated_) {
    space->invalidated =
        InvalidationsIn(generation_of(space->record)) != InvalidationsIn(space->record.generation);
  }
  for (auto& [digest, space] : spaces_) {
    NamespaceRecord record = space->record;
    record.generation = generation_of(record);
    if (record.generation == space->record.generation) continue;
    const bool invalidated =
        InvalidationsIn(record.generation) != InvalidationsIn(space->record.generation);
    space->outdated = true;
    space->invalidated = invalidated;
    outdated_.push_back(
        std::exchange(space, std::make_unique<Namespace>(std::move(record), context_)));
    for (auto& [worker, opened] : opened_) {
      const auto found = opened.find(digest);
      if (found == opened.end() || found->second == nullptr) continue;
      found->second = invalidated ? nullptr : space.get();
      space->openers += invalidated ? 0 : 1;
    }
  }
}

std::vector<const Namespace*> Namespaces::Within(const Scope& scope) const {
  std::vector<const Namespace*> found;
  for (const auto& [digest, space] : spaces_) {
    if (scope.Has(space->record)) found.push_back(space.get());
  }
  return found;
}

std::vector<const Namespace*> Namespaces::OpenedBy(WorkerId worker) const {
  std::vector<const Namespace*> found;
  if (const auto opened = opened_.find(worker); opened != opened_.end()) {
    for (const auto& [digest, space] : opened->second) {
      if (space != nullptr) found.push_back(space);
    }
  }
  return found;
}

std::vector<NamespaceStatus> Namespaces::Status() const {
  std::vector<NamespaceStatus> all;
  for (const auto& [digest, space] : spaces_) {
    all.push_back({digest, space->tenant().ShortName(), space->record.model, space->shape(),
                   space->totals().used, space->totals().traffic, std::nullopt,
                   space->differing_fields, space->openers});
    if (space->last_use) all.back().since_last_use = context_.unix_time() - *space->last_use;
  }
  return all;
}

std::vector<std::string> Namespaces::Models() const {
  std::set<std::string_view> names;
  for (const auto& [digest, space] : spaces_) names.insert(space->record.model);
  return {names.begin(), names.end()};
}

Namespace& Namespaces::Recover(const NamespaceRecord& record) {
  std::unique_ptr<Namespace>& space = spaces_[record.digest];
  if (!space) space = std::make_unique<Namespace>(record, context_);
  Complete(*space, record);
  space->closed_at = ++closings_;
  return *space;
}

void Namespaces::Sweep() {
  std::erase_if(outdated_, [](const auto& space) { return space->empty(); });
  absl::erase_if(spaces_, [](const auto& entry) {
    return entry.second->openers == 0 && entry.second->empty();
  });
}

}  // namespace kvtier::daemon
