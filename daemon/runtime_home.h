#pragma once

#include <memory>
#include <string>
#include <thread>

#include "daemon/rpc/listener.h"

namespace kvtier::daemon {

// Owns the runtime directory's lock file and sockets. If one of them is deleted or replaced, it is
// created again within a second, unless another daemon has taken the lock meanwhile.
class RuntimeHome {
 public:
  // Why Claim would fail; kAlreadyExists if a daemon runs there. Changes nothing.
  static absl::Status Check(const std::string& dir);
  // Creates and locks the directory.
  static absl::StatusOr<std::unique_ptr<RuntimeHome>> Claim(const std::string& dir);

  // Creates the sockets. Until this call, clients find no daemon.
  absl::Status Listen();
  // Removes the sockets, whose servers must have stopped, and keeps the lock.
  void StopListening();

  Listener& cache() { return sockets_->cache; }
  Listener& admin() { return sockets_->admin; }
  Listener& memory() { return sockets_->memory; }

  // Fails while the lock file or a socket is lost and cannot be created again. Thread-safe.
  absl::Status health() const;

 private:
  struct Sockets {
    explicit Sockets(const std::string& dir);

    Listener memory;
    Listener cache;
    Listener admin;
  };

  explicit RuntimeHome(std::string dir) : dir_(std::move(dir)) {}
  absl::Status TakeLock();
  absl::Status Mend();

  const std::string dir_;
  UniqueFd lock_;
  FileState lock_file_;
  std::unique_ptr<Sockets> sockets_;
  mutable Mutex mutex_;
  absl::Status health_ ABSL_GUARDED_BY(mutex_);
  std::jthread watcher_;
};

}  // namespace kvtier::daemon
