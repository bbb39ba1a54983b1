#pragma once

#include <atomic>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "base/posix.h"
#include "storage/ssd/io_scheduler.h"

namespace kvtier {

// One address space, striped over one file in each directory. The files grow in large steps as
// they fill, which keeps them contiguous and keeps allocation out of the writes.
//
// Thread-safe, but Grow must not run twice at once.
class DataFiles {
 public:
  struct Config {
    std::vector<std::filesystem::path> directories;
    Bytes capacity;
    Bytes min_free;
    bool direct = true;
  };

  // Cuts off what lies beyond the capacity.
  static absl::StatusOr<std::unique_ptr<DataFiles>> Open(const Config& config, IoBackend& backend);

  // Whether the files already reach the end of `extents`.
  bool Cover(const ExtentList& extents) const;
  // Makes them do so, unless that would leave less than `min_free`. Blocks.
  absl::Status Grow(const ExtentList& extents);
  absl::Status Sync();

  // The I/O between `on_disk` and the equally large `in_memory`, which counts from `base`.
  std::vector<IoPiece> Pieces(const ExtentList& on_disk, std::byte* base,
                              const ExtentList& in_memory) const;

  uint64_t syncs() const { return syncs_; }
  uint64_t allocations() const { return allocations_; }
  // Empty while O_DIRECT is in use, or was not asked for.
  const std::string& direct_refusal() const { return direct_refusal_; }

 private:
  DataFiles(Config config, IoBackend& backend) : config_(std::move(config)), backend_(backend) {}
  absl::StatusOr<UniqueFd> OpenFile(const std::filesystem::path& path);
  Bytes FileSizeFor(const ExtentList& extents) const;

  const Config config_;
  IoBackend& backend_;
  std::vector<UniqueFd> files_;
  std::string direct_refusal_;
  std::atomic<uint64_t> syncs_ = 0;
  std::atomic<uint64_t> allocations_ = 0;
  std::atomic<uint64_t> file_size_ = 0;  // Of the shortest.
};

}  // namespace kvtier
