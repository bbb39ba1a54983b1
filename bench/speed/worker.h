#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/harness/daemon_process.h"
#include "bench/speed/pairs.h"
#include "kvtier/client.h"

namespace kvtier::bench {

// A daemon of the benchmark's own, with this process as its worker. The prefix lies in the
// region's blocks in random order.
class SpeedWorker {
 public:
  SpeedWorker(std::string runtime_dir, std::vector<Buffer> buffers, Layout layout,
              size_t blocks_per_segment);

  // Returns once the daemon is idle: its arena is touched.
  absl::Status Restart(Bytes ram, std::vector<std::string> flags);

  void UseFreshKeys();
  // Fails unless all of it is stored. The write-behind finishes afterwards, untimed.
  absl::StatusOr<Sample> Publish();
  // From Acquire until the bytes are in the region. Fails unless `tier` served all of it.
  absl::StatusOr<Sample> Restore(Tier tier, const TransferOptions& options = {});

  // The same two, untimed. Store waits for no write; Load takes the head of any chain.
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

std::string SizeFlag(Bytes size);

}  // namespace kvtier::bench
