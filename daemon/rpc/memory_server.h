#pragma once

#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "base/descriptor_socket.h"
#include "daemon/rpc/listener.h"

namespace kvtier::daemon {

class Driver;
struct Worker;

// Serves memory.sock, which passes file descriptors because gRPC cannot; see memory.proto. One
// thread serves all connections and blocks on none. The first process to present a worker's token
// here is taken to be that worker, and the worker is detached when that process exits.
class MemoryServer {
 public:
  MemoryServer(Listener& listener, Driver& driver, bool arena_view);
  // Checks that the server at `path` answers a request by the deadline.
  static absl::Status Ping(const std::string& path, Time deadline);
  ~MemoryServer();

 private:
  struct Answer {
    uint64_t descriptor_id = 0;
    int fd = -1;
  };

  struct Watched {
    UniqueFd process;
    std::weak_ptr<Worker> worker;
  };

  void Run();
  void Serve(int connection);
  void WatchPeer(int connection, const std::shared_ptr<Worker>& worker);
  absl::StatusOr<Answer> AnswerTo(int connection);

  Driver& driver_;
  const bool arena_view_;
  Listener& listener_;
  const UniqueFd stop_;
  std::vector<Watched> workers_;
  std::thread thread_;
};

}  // namespace kvtier::daemon
