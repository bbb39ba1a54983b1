#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "storage/ssd/budget.h"
#include "storage/ssd/index_records.h"
#include "storage/ssd/sqlite.h"

namespace kvtier {

// Lists what a store's data file holds. The database stays within the budget by SQLite's page
// limit, and its log by checkpoints and by splitting large commits.
//
// Not thread-safe.
class SsdIndex {
 public:
  // Creates the file if it is missing, and upgrades one of format 1. Gives kDataLoss if it is
  // damaged.
  static absl::StatusOr<std::unique_ptr<SsdIndex>> Open(const std::filesystem::path& path,
                                                        const SsdBudget& budget);
  // The same, but a damaged file is renamed and a new one begun. `warning` then says so.
  static absl::StatusOr<std::unique_ptr<SsdIndex>> OpenOrSetAside(const std::filesystem::path& path,
                                                                  const SsdBudget& budget,
                                                                  std::string& warning);

  // Offers every namespace and then every segment, oldest first. Erases segments that are malformed
  // or not kept, and namespaces that are left without any.
  absl::Status Recover(const RecordFilters& filters);

  // Durable on success. After a failure some leading changes may have been made; repeating the
  // call is safe.
  absl::Status Commit(std::span<const IndexChange> changes);

  // Applies a budget, and gives back the pages beyond it, or with `compact` all free ones, as far
  // as the rows allow.
  absl::Status Resize(const SsdBudget& budget, bool compact);

  // Writes the live rows into a new, durable database. Unlike the index itself, the copy has no
  // remains of erased rows in the unused parts of its pages.
  absl::Status CopyTo(const std::filesystem::path& path);

 private:
  SsdIndex(Database database, const SsdBudget& budget);
  absl::Status SetUp();
  absl::Status Checkpoint(const char* mode);
  absl::StatusOr<uint64_t> Count(const char* pragma);
  absl::Status Scan(const RecordFilters& filters, std::vector<SegmentRow>& segments_to_erase,
                    std::vector<IndexChange>& namespaces_to_erase);
  absl::Status CommitSome(std::span<const IndexChange>& changes);
  absl::Status Apply(const IndexChange& change);

  Database database_;
  uint64_t frame_limit_;
  uint64_t frames_ = 0;
  Statement insert_namespace_;
  Statement erase_namespace_;
  Statement insert_segment_;
  Statement erase_segment_;
  Statement set_parent_;
  Statement set_slot_;
  Statement set_extents_;
  Statement set_note_;
  Statement set_usage_;
  Statement set_learned_;
};

}  // namespace kvtier
