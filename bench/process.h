#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/posix.h"

namespace kvtier::bench {

// A child process whose output is captured. It is killed when this object, or the thread that
// started it, goes. It inherits no KVTIER_* variable, so that it cannot touch a real cache.
class Process {
 public:
  // With `input`, that descriptor becomes its standard input.
  static absl::StatusOr<Process> Start(const std::vector<std::string>& arguments, int input = -1);
  Process(Process&& other) noexcept;
  Process& operator=(Process&& other) noexcept;
  ~Process();

  void Signal(int signal) const;
  // Both give the exit code, or 128 plus the signal that ended it.
  int Wait();
  std::optional<int> Poll();

  pid_t pid() const { return pid_; }
  std::string out() const;
  std::string err() const;
  Duration CpuTime() const;

 private:
  Process() = default;
  std::optional<int> Reap(int flags);

  pid_t pid_ = -1;
  std::optional<int> exit_code_;
  UniqueFd out_;
  UniqueFd err_;
};

// The path of one of kvtier's programs, which lie side by side.
std::string ProgramPath(std::string_view name);

// Turns SIGINT and SIGTERM into an error from CheckInterrupt, so that temporary files get removed.
void DeferInterrupts();
absl::Status CheckInterrupt();

}  // namespace kvtier::bench
