#pragma once

#include <memory>
#include <string>
#include <vector>

#include "bench/harness/daemon_process.h"
#include "bench/harness/temp_dir.h"
#include "daemon/daemon.h"
#include "tests/support/faulty_disk.h"

namespace kvtier {

// A daemon in a temporary directory, as the real program.
class TestDaemon {
 public:
  // An --ssd among the flags gets a directory.
  explicit TestDaemon(const std::vector<std::string>& flags);
  // After a failed REQUIRE, prints the daemon's log, which has any sanitizer's report.
  ~TestDaemon();

  void Start(std::vector<std::string> flags);
  void Start() { Start(flags_); }
  // Returns its exit code.
  int Stop(int signal);
  // Stops it with SIGSTOP, and returns once that has taken effect.
  void Freeze();
  void Thaw();

  v1::StatusReply Status() const;
  v1::FlushReply Flush() const;
  std::string runtime_dir() const { return dir / "run"; }
  bench::Process& process() { return running_->process; }

  const bench::TempDir dir;

 private:
  std::vector<std::string> flags_;
  std::optional<bench::DaemonProcess> running_;
};

// A daemon inside the test's process, whose disk the test can disturb.
class EmbeddedDaemon {
 public:
  EmbeddedDaemon(Bytes ram, Bytes ssd);
  ~EmbeddedDaemon();

  // Drains the running daemon, if there is one, and starts a new one with `config`.
  void Restart();
  absl::Status TryRestart();
  absl::Status Drain() { return running_->Drain(); }
  Admin admin() const;
  v1::StatusReply Status() const;

  const bench::TempDir dir;
  FaultyDisk disk;
  daemon::Config config;

 private:
  std::unique_ptr<daemon::Daemon> running_;
};

struct Ran {
  int code;
  std::string out;
  std::string err;
};

// One of kvtier's programs, or the one at an absolute path.
bench::Process StartProgram(std::vector<std::string> arguments);
// The same, to its end.
Ran RunProgram(std::vector<std::string> arguments);

// As du counts it.
Bytes DiskUsage(const std::string& dir);

void WriteFile(const std::string& path, const std::string& content);
std::string ReadFile(const std::string& path);
void FlipByte(const std::string& path, Bytes offset);

}  // namespace kvtier
