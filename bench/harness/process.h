#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/posix.h"

namespace kvtier::bench {

// A child process whose output is captured. The child is killed when this object is destroyed, and
// when the thread that started it ends. It inherits no KVTIER_* environment variable, so that it
// cannot touch a real cache.
class Process {
 public:
  // What Wait returns for a child that did not end in time. No process can exit with this code.
  static constexpr int kStuck = -1;

  // If `input` is given, that file descriptor becomes the child's standard input.
  static absl::StatusOr<Process> Start(const std::vector<std::string>& arguments, int input = -1);
  Process(Process&& other) noexcept;
  Process& operator=(Process&& other) noexcept;
  ~Process();

  void Signal(int signal) const;
  // Returns the child's exit code, or 128 plus the signal that ended it. A child that is still
  // running after `limit` is killed, and the result is kStuck.
  int Wait(Duration limit = std::chrono::minutes(4));
  // Like Wait, but returns nullopt at once if the child is still running.
  std::optional<int> Poll();

  pid_t pid() const { return pid_; }
  std::string out() const;
  std::string err() const;
  // The last line of err(), which is where a program that fails says why.
  std::string LastErrorLine() const;
  Duration CpuTime() const;

 private:
  Process() = default;
  std::optional<int> Reap(int flags);
  void Kill();

  pid_t pid_ = -1;
  std::optional<int> exit_code_;
  UniqueFd out_;
  UniqueFd err_;
};

// The value on the first "key: value" line with this key in a file of /proc; empty if there is
// none.
std::string ProcField(const std::string& path, std::string_view key);
Bytes InstalledMemory();

// The path of one of kvtier's programs, which lie side by side.
std::string ProgramPath(std::string_view name);

// Turns SIGINT and SIGTERM into an error from CheckInterrupt, so that temporary files get removed.
void DeferInterrupts();
absl::Status CheckInterrupt();

}  // namespace kvtier::bench
