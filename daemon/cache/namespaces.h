#pragma once

#include <memory>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "daemon/cache/inventory.h"
#include "daemon/cache/status.h"
#include "daemon/cache/sweep.h"
#include "daemon/cache/types.h"

namespace kvtier::daemon {

// The error for a call on a namespace whose model has been invalidated.
absl::Status Invalidated();

// The namespaces, and which worker has opened which. A namespace is forgotten when it is empty
// and no worker has it open. When the table is full, the tenant that has the most
// makes room, with the one that has been closed longest.
class Namespaces {
 public:
  Namespaces(CoreContext& context, Inventory& inventory)
      : context_(context), inventory_(inventory) {}

  // `evict` removes a namespace's segments, unless some are pinned or in use.
  absl::Status Open(WorkerId worker, const NamespaceRecord& record,
                    absl::FunctionRef<void(const Namespace&)> evict);
  void Close(WorkerId worker, const Digest& digest);
  void ForgetWorker(WorkerId worker);

  // Checks the chain's keys, and that the worker has opened its namespace.
  absl::StatusOr<Namespace*> Resolve(WorkerId worker, const ChainRef& chain) const;

  // Sets aside the namespaces that have another generation now. Their workers go on in empty
  // successors, unless the model was invalidated.
  void Outdate(GenerationOf generation_of);
  // Forgets the namespaces that are empty, and outdated or not open.
  void Sweep();
  std::vector<const Namespace*> Within(const Scope& scope) const;
  std::vector<const Namespace*> OpenedBy(WorkerId worker) const;
  std::vector<NamespaceStatus> Status() const;
  std::vector<std::string> Models() const;

  // Finds the namespace, or creates it unopened. The record must be of its model's generation.
  Namespace& Recover(const NamespaceRecord& record);

  size_t size() const { return spaces_.size(); }

 private:
  void MakeRoom(absl::FunctionRef<void(const Namespace&)> evict);
  void Leave(Namespace* space);

  void Complete(Namespace& space, const NamespaceRecord& record);

  CoreContext& context_;
  Inventory& inventory_;
  uint64_t closings_ = 0;
  absl::flat_hash_map<Digest, std::unique_ptr<Namespace>> spaces_;
  std::vector<std::unique_ptr<Namespace>> outdated_;
  // Null for one that was invalidated after the worker opened it.
  absl::flat_hash_map<WorkerId, absl::flat_hash_map<Digest, Namespace*>> opened_;
};

}  // namespace kvtier::daemon
