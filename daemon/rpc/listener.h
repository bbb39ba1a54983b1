#pragma once

#include <sys/types.h>

#include <string>

#include "base/mutex.h"
#include "base/posix.h"
#include "storage/ssd/directory.h"

namespace kvtier::daemon {

// A listening Unix socket that can be bound anew, without disturbing its server or its connections.
//
// Thread-safe.
class Listener {
 public:
  // `type` is SOCK_STREAM or SOCK_SEQPACKET. Nothing listens before Bind.
  Listener(std::string path, int type, mode_t mode);
  // Removes the socket, unless another has taken its place.
  ~Listener();

  // Replaces whatever is at the path.
  absl::Status Bind();
  // Fails unless the path still leads to this socket.
  absl::Status Check() const;

  // A descriptor to poll: readable while a connection waits. Bind does not change it.
  int fd() const { return ready_.get(); }
  // Returns a non-blocking connection, or an invalid descriptor if none is waiting.
  UniqueFd Accept();

 private:
  const std::string path_;
  const int type_;
  const mode_t mode_;
  const UniqueFd ready_;  // An epoll instance.
  mutable Mutex mutex_;
  UniqueFd socket_ ABSL_GUARDED_BY(mutex_);
  FileState file_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvtier::daemon
