#pragma once

#include <atomic>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "base/posix.h"
#include "storage/ssd/directory.h"
#include "storage/ssd/io_scheduler.h"

namespace kvtier {

// The file that holds a store's segments. It grows in large steps as it fills, which keeps it
// contiguous and keeps allocation out of the writes.
//
// Thread-safe, but Reserve and Resize must not run at once, or twice at once.
class DataFile {
 public:
  struct Counts {
    std::atomic<uint64_t> syncs = 0;
    std::atomic<uint64_t> allocations = 0;
  };

  struct Config {
    std::filesystem::path directory;
    Bytes capacity;
    Bytes min_free;
    bool direct = true;
    Counts* counts = nullptr;  // Must outlive the file.
  };

  // The file may reach beyond the capacity until Resize is called.
  static absl::StatusOr<std::unique_ptr<DataFile>> Open(const Config& config, IoBackend& backend);

  // Whether the file already reaches the end of `extents`.
  bool Cover(const ExtentList& extents) const;
  // Whether a write there takes nothing more from the file system.
  bool AreAllocated(const ExtentList& extents) const { return !sparse_ && Cover(extents); }
  // Makes room for a write, unless it and `in_flight` more would cut into the reserve. Blocks.
  absl::Status Reserve(const ExtentList& extents, Bytes in_flight);
  // Fails if the file system has less free than the reserve and `wanted`. Blocks.
  absl::Status CheckReserve(Bytes wanted = {}) const;
  void set_min_free(Bytes size) { min_free_ = size; }
  // Gives the holes' space back; without can_punch(), only of those at the end. The file grows
  // ahead of need only up to `solid_below`. Blocks.
  absl::Status Resize(ExtentList holes, Bytes solid_below);
  Bytes size() const { return size_; }
  bool can_punch() const { return can_punch_; }

  // After one failure, every later call fails too: the kernel may have thrown the unwritten data
  // away, and reports that only once.
  absl::Status Sync();
  absl::Status sync_failure() const;
  // Fails if the file was deleted, replaced or cut short. Blocks.
  absl::Status CheckStillThere() const;

  // The I/O between `on_disk` and the equally large `in_memory`, which counts from `base`.
  std::vector<IoPiece> Pieces(const ExtentList& on_disk, std::byte* base,
                              const ExtentList& in_memory) const;

  // Empty while O_DIRECT is in use, or was not asked for.
  const std::string& direct_refusal() const { return direct_refusal_; }

 private:
  DataFile(Config config, IoBackend& backend)
      : config_(std::move(config)), backend_(backend), min_free_(config_.min_free) {}
  absl::Status OpenFile();
  absl::Status Grow(Bytes needed);

  const Config config_;
  IoBackend& backend_;
  std::atomic<Bytes> min_free_;
  Bytes solid_size_;
  std::atomic<bool> sparse_ = false;  // The file may have holes.
  UniqueFd file_;
  FileState state_;
  std::string direct_refusal_;
  bool can_punch_ = true;
  Mutex sync_mutex_;  // Of two syncs at once, only one would hear of an error.
  mutable Mutex failure_mutex_;
  absl::Status sync_failure_ ABSL_GUARDED_BY(failure_mutex_);
  std::atomic<Bytes> size_;
};

}  // namespace kvtier
