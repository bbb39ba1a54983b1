#pragma once

#include <filesystem>
#include <string>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "base/mutex.h"
#include "storage/generations.h"
#include "storage/ssd/index_records.h"

namespace kvtier::daemon {

// The first of $XDG_STATE_HOME/kvtier, ~/.local/state/kvtier and /var/tmp/kvtier-UID that this user
// has permission to write.
std::string DefaultStateDir();

// Keeps the models' generations (see Generations) in a file of the state directory, so that a
// restart cannot undo an invalidate or a clear. Workers identify a daemon by its runtime directory,
// so each machine and runtime directory has its own file. A second copy in the runtime directory
// helps where the state directory is lost with the daemon, as in a container. The files are created
// by the first Raise, and written again if they go missing.
//
// Thread-safe. Only the constructor, the destructor, Save, ReadFormer and NameIn wait for a disk.
class Ledger {
 public:
  // If the file is damaged and there is no copy, every model is invalidated, since any of them may
  // have been. A file that cannot be read is tried again in the background; see unread().
  Ledger(const std::string& state_dir, const std::string& runtime_dir);
  ~Ledger();

  uint64_t GenerationOf(const NamespaceRecord& space) const;
  uint64_t TenantClears() const;
  Generations Copy() const;
  // These take effect at once, and are saved in the background.
  void Raise(std::string_view model, uint64_t step);
  void ClearTenant(std::string_view tenant, std::string_view model);
  void Merge(const Generations& other);

  // Fails while the generations may be too low, because the file has not been read yet.
  absl::Status unread() const;
  // If the background thread has now read a file that was unreadable, merges it and returns true.
  bool CatchUp();

  // Each SSD directory records the path of the ledger that it was last used with, because that
  // ledger may record invalidations made while the directory was not in use. ReadFormer reads the
  // ledger that `directory` names. NameIn records this ledger's path in `directory`.
  Generations ReadFormer(const std::string& directory) const;
  absl::Status NameIn(const std::string& directory) const;

  // Waits until all raises so far are durable, or saving them has failed.
  absl::Status Save(absl::FunctionRef<bool()> give_up);
  // Fails while the file is unread, or if the latest attempt to write it failed.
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
