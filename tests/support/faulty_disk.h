#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "base/mutex.h"
#include "storage/ssd/io_backend.h"
#include "storage/ssd/ssd_config.h"

namespace kvtier {

// Stands in front of the real I/O backend and disturbs its calls. Must outlive the store.
class FaultyDisk {
 public:
  void InstallIn(SsdConfig& config);

  // Calls wait between these two.
  void Stall();
  void Resume();

  std::atomic<int> read_error = 0;  // An errno value, or 0.
  std::atomic<int> write_error = 0;
  std::atomic<int> syncs_to_fail = 0;  // Each throws away what was written since the last sync.
  std::atomic<bool> can_punch = true;
  std::atomic<bool> refuses_unless_blocking = false;  // With EAGAIN, as some kernels' io_uring.
  std::optional<Bytes> direct_alignment;              // In place of the real one.
  std::atomic<bool> short_transfers = false;          // Each call moves one page.
  std::atomic<size_t> reads = 0;
  std::atomic<size_t> writes = 0;
  std::atomic<size_t> syncs = 0;

 private:
  class Backend;

  Mutex mutex_;
  ExtentList unsynced_ ABSL_GUARDED_BY(mutex_);
  bool stalled_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::pair<IoBackend*, IoCall>> held_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvtier
