#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "bench/gpu/engine.h"

namespace kvtier::bench {

// K or V of one layer of Llama-3.1-8B for a block of 16 tokens.
inline constexpr Bytes kUsualPiece = KiB(32);

struct GpuOptions {
  // The size of the prompt in the checks. 128 MiB is enough to make a transfer reuse its staging
  // areas.
  Bytes checked() const { return std::min(prefix, MiB(128)); }

  Bytes prefix = GiB(1);
  uint64_t pairs = 5;
  Bytes weights = GiB(4);  // The most bytes that one modelled decode step reads.
  uint64_t steps = 200;    // Decode steps for one p99.
};

// One way to deploy a daemon and an engine.
struct Setup {
  std::string copy = "auto";  // For --gpu-copy.
  Allocation allocation = Allocation::kClassic;
  Bytes piece = kUsualPiece;
  bool daemon_sees_gpus = true;
  // The daemon runs as another user, in PID, IPC and mount namespaces of its own, with its own
  // /dev/shm.
  bool apart = false;
};

// A daemon of the benchmark's own, and what is expected of it on this machine.
class Rig {
 public:
  // `dir` is an empty directory. Makes a context on the first GPU.
  static absl::StatusOr<std::unique_ptr<Rig>> Create(const std::string& dir, const Setup& setup);

  // Fails, with the reason, if this machine or user cannot have the setup take that path. An empty
  // path stands for any.
  absl::Status CheckPossible(std::string_view path) const;
  // The best that the driver allows: "direct", "staged" or "host".
  std::string_view ExpectedPath(Bytes piece) const;

  // Kills the daemon before it, if there is one.
  absl::Status StartDaemon(Bytes ram, std::vector<std::string> flags = {});
  void KillDaemon();
  absl::StatusOr<std::unique_ptr<Engine>> NewEngine(Bytes size, size_t caches = 1) const;
  // Fails with the message `otherwise` unless the daemon's status meets the condition eventually.
  absl::Status AwaitStatus(std::string_view otherwise,
                           absl::FunctionRef<bool(const v1::StatusReply&)> condition) const;

  // The path that the daemon's status names for an engine that has made a transfer. Fails unless
  // it is the expected one, and if the status shows an error on a GPU.
  absl::StatusOr<v1::GpuPath> ConfirmPath(const Engine& engine, Bytes piece) const;

  const Setup& setup() const { return setup_; }
  const gpu::Device& device() const { return device_; }
  bool is_exclusive() const { return !sharing_.ok(); }
  const std::string& dir() const { return dir_; }
  std::string runtime_dir() const { return dir_ + "/daemon/run"; }
  std::string ssd_dir() const { return dir_ + "/daemon/ssd"; }
  const DaemonProcess& daemon() const { return *daemon_; }
  // Of the running daemon; empty without one.
  std::string LastLogLine() const { return daemon_ ? daemon_->process.LastErrorLine() : ""; }

 private:
  Rig(std::string dir, Setup setup, const gpu::Device& device);
  std::vector<std::string> Launcher() const;

  const std::string dir_;
  const Setup setup_;
  const gpu::Device& device_;
  // What the driver says, asked without kvtier's help.
  absl::Status sharing_;
  absl::Status handles_;
  absl::Status fds_;
  std::optional<DaemonProcess> daemon_;
};

// Repeats `attempt` until it succeeds, or gives its last error after 20 seconds.
absl::Status Eventually(absl::FunctionRef<absl::Status()> attempt);

}  // namespace kvtier::bench
