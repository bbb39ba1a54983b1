#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/harness/daemon_process.h"
#include "bench/speed/pairs.h"
#include "kvtier/client.h"

namespace kvtier::bench {

// Starts a daemon for the benchmark, and acts as its worker. The worker has one prompt, the prefix,
// whose segments fill the region's blocks in random order.
class SpeedWorker {
 public:
  SpeedWorker(std::string runtime_dir, std::vector<Buffer> buffers, Layout layout,
              size_t blocks_per_segment);

  // Returns once the new daemon has allocated all of its RAM tier, and so is idle.
  absl::Status Restart(Bytes ram, std::vector<std::string> flags);

  void UseFreshKeys();
  // Times a publish of the whole prefix, and then waits, untimed, for its writes to the SSD.
  absl::StatusOr<Sample> Publish();
  // Times a restore from Acquire until the bytes are in the region. Fails unless the whole prefix
  // came from `tier`.
  absl::StatusOr<Sample> Restore(Tier tier, const TransferOptions& options = {});

  // Publish and Restore without the timing. Store does not wait for the SSD. Load puts the segments
  // of any `keys` into the blocks of the prefix's first positions.
  absl::Status Store();
  absl::Status Load(KeySpan keys, Tier tier, const TransferOptions& options = {});

  KeySpan keys() const { return keys_; }
  const std::vector<Placement>& placements() const { return placements_; }
  const DaemonProcess& daemon() const { return *daemon_; }

 private:
  const std::string runtime_dir_;
  const std::vector<Buffer> buffers_;
  const Layout layout_;
  std::vector<Placement> placements_;
  std::optional<DaemonProcess> daemon_;
  std::optional<Client> client_;
  Namespace space_;
  KeyChain keys_;
  uint64_t chains_ = 0;
};

}  // namespace kvtier::bench
