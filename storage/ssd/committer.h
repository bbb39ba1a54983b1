#pragma once

#include <functional>
#include <span>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "base/posix.h"
#include "storage/ssd/index_records.h"

namespace kvtier {

struct CommitResult {
  absl::Status status;
  // How many of all the changes ever added are now durable.
  uint64_t committed = 0;
  Duration time{};
  ThreadUsage usage;
};

// Commits index changes in groups, on its own thread, because one commit costs two syncs and about
// 20 KB of writes. A failed group is tried again with what has come since.
//
// Thread-safe. The destructor commits what is left.
class Committer {
 public:
  using Commit = std::function<absl::Status(std::span<const IndexChange>)>;
  using Report = std::function<void(const CommitResult&)>;

  Committer(Commit commit, Report report);
  ~Committer();

  // The change is committed within 100 ms.
  void Add(IndexChange change);
  // Commits without waiting for more changes.
  void Hurry();

 private:
  void Run();
  bool TakeGroup(std::vector<IndexChange>& group);

  const Commit commit_;
  const Report report_;
  Mutex mutex_;
  Condition changed_;
  std::vector<IndexChange> waiting_ ABSL_GUARDED_BY(mutex_);
  Time due_ ABSL_GUARDED_BY(mutex_) = Time::max();
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace kvtier
