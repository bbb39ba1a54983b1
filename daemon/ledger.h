#pragma once

#include <filesystem>
#include <string>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "base/mutex.h"
#include "storage/generations.h"

namespace kvtier::daemon {

// $XDG_STATE_HOME/kvtier, else ~/.local/state/kvtier, else /var/tmp/kvtier-UID: the first that is
// not closed to this user.
std::string DefaultStateDir();

// Keeps the models' generations across restarts, in a file of the state directory. Workers know a
// daemon by its runtime directory, so each runtime directory of each machine has a file of its own.
// A copy in the runtime directory covers a state directory that does not outlive the daemon, as in
// a container. No file exists before the first raise, and one that goes missing is written again.
//
// Thread-safe. Only the constructor and the destructor wait for a disk without being told to.
class Ledger {
 public:
  // Without a copy, nobody knows what a damaged file forbade, so every model is invalidated. A file
  // that cannot be read is tried again in the background; see unread().
  Ledger(const std::string& state_dir, const std::string& runtime_dir);
  ~Ledger();

  uint64_t GenerationOf(std::string_view model) const;
  Generations Copy() const;
  // Both take effect at once, and are saved in the background. See Generations.
  void Raise(std::string_view model, uint64_t step);
  void Merge(const Generations& other);

  // Fails while the generations may be too low, because the file has not been read yet.
  absl::Status unread() const;
  // Merges the file if it has been read since the start, and returns whether it did.
  bool CatchUp();

  // A store notes which ledger it was last kept under, since that one may have been raised while
  // the store was closed. These read the ledger that `directory` names, and name this one there.
  // Both block.
  Generations ReadFormer(const std::string& directory) const;
  absl::Status NameIn(const std::string& directory) const;

  // Waits until all raises so far are durable, or saving them has failed.
  absl::Status Save(absl::FunctionRef<bool()> give_up);
  // Why the file is not up to date, if the latest try to write it has failed.
  absl::Status health() const;

 private:
  void Load();
  void TryToRead();
  void Run();

  const std::filesystem::path home_;
  const std::filesystem::path copy_;
  mutable Mutex mutex_;
  Condition changed_;
  Generations generations_ ABSL_GUARDED_BY(mutex_);
  uint64_t version_ ABSL_GUARDED_BY(mutex_) = 0;  // Counts the changes.
  uint64_t tried_version_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status health_ ABSL_GUARDED_BY(mutex_);
  absl::Status unread_ ABSL_GUARDED_BY(mutex_);
  std::optional<Generations> read_late_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace kvtier::daemon
