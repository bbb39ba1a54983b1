#pragma once

#include <memory>
#include <string>
#include <thread>

#include "base/descriptor_socket.h"

namespace kvtier::daemon {

class Driver;

// Serves memory.sock; see memory.proto. One thread serves all connections and blocks on none.
class MemoryServer {
 public:
  static absl::StatusOr<std::unique_ptr<MemoryServer>> Start(const std::string& path,
                                                             Driver& driver, bool arena_view);
  ~MemoryServer();

 private:
  struct Answer {
    uint64_t descriptor_id = 0;
    int fd = -1;
  };

  MemoryServer(UniqueFd listener, Driver& driver, bool arena_view);
  void Run();
  void Serve(int connection);
  absl::StatusOr<Answer> AnswerTo(int connection);

  Driver& driver_;
  const bool arena_view_;
  const UniqueFd listener_;
  const UniqueFd stop_;
  std::thread thread_;
};

}  // namespace kvtier::daemon
