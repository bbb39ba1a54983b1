#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/harness/daemon_process.h"
#include "bench/harness/temp_dir.h"
#include "kvtier/client.h"

namespace kvtier::bench {

// A daemon of the benchmark's own, to be filled with many segments whose content does not matter.
class CrowdedDaemon {
 public:
  static constexpr Bytes kLargestSegment = MiB(4);

  // `flags` must set --ssd.
  CrowdedDaemon(TempDir dir, std::vector<std::string> flags)
      : dir_(std::move(dir)), flags_(std::move(flags)) {}

  // Kills the running daemon, if any. Returns the time until the new daemon first answers.
  absl::StatusOr<Duration> Restart();
  // Chains with different numbers share no key.
  static KeyChain Chain(uint64_t number, size_t length);
  // Publishes the positions from `first` on. The earlier keys only link them to their chain.
  absl::Status Publish(KeySpan keys, Bytes segment, uint32_t first = 0);

  Client& client() { return *client_; }
  const Namespace& space() const { return space_; }
  std::string runtime_dir() const { return dir_ / "run"; }
  const Admin& admin() const { return daemon_->admin; }
  // The number after `field` in that file of /proc/PID.
  absl::StatusOr<uint64_t> ProcNumber(std::string_view file, std::string_view field) const;

 private:
  const TempDir dir_;
  const std::vector<std::string> flags_;
  std::optional<DaemonProcess> daemon_;
  std::optional<Client> client_;
  SharedMemory memory_;
  Namespace space_;
  Region region_;
};

}  // namespace kvtier::bench
