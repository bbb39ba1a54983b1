#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/thread_pool.h"
#include "kvtier/results.h"
#include "storage/ssd/budget.h"
#include "storage/ssd/committer.h"
#include "storage/ssd/data_files.h"
#include "storage/ssd/directories.h"
#include "storage/ssd/ssd_config.h"

namespace kvtier {

class SsdIndex;

// One segment's way between memory and the SSD. Both extent lists have its padded size, except that
// an encoded segment is read from fewer pages.
struct SegmentIo {
  SegmentIdentity identity;
  ExtentList in_memory;
  ExtentList on_disk;
};

struct SegmentIoResult {
  // kDataLoss if a read found the segment damaged.
  absl::Status status;
  uint64_t checksum = 0;
  Bytes stored;     // How much of `on_disk`, from its start, holds the segment.
  Timings timings;  // Queue, read or write, verify, and the codec.
};

// Carries out the SSD tier's transfers and index changes. Which extents are free is the cache
// core's knowledge, not this class's. An index change is committed only after the data that was
// written before it has been synced.
//
// Thread-safe after Recover. No transfer may be running when it is destroyed.
class SsdStore {
 public:
  using Done = absl::AnyInvocable<void(const SegmentIoResult&)>;

  struct Mode {
    bool io_uring = false;
    bool direct_io = false;
    std::string fallback_reason;
  };

  // Transfers count memory offsets from `memory`. Checksums and the codec run on `cpu`.
  static absl::StatusOr<std::unique_ptr<SsdStore>> Open(const SsdConfig& config, std::byte* memory,
                                                        ThreadPool& cpu);
  ~SsdStore();

  // Offers the records that are of a current generation and lie within the data files.
  absl::Status Recover(const RecordFilters& filters, Committer::Report report_commits);

  // A read starts at the next Dispatch, so that neighbours merge.
  void Read(SegmentIo io, uint64_t checksum, Done done);
  void Dispatch() { scheduler_.Dispatch(); }
  void Write(SegmentIo io, Done done);

  void Change(IndexChange change) { committer_->Add(std::move(change)); }
  void CommitNow() { committer_->Hurry(); }

  // These run in turn on a thread of the store, and answer there.
  using Answer = absl::AnyInvocable<void(const absl::Status&)>;
  // Does nothing while an earlier one is unanswered.
  void CheckReserve(Answer answer);
  void Probe(Answer answer);
  // Also applies the latest SetLimits to the index.
  void Resize(ExtentList holes, Bytes solid_below, bool compact, Answer answer);

  // These block. A larger budget than before is refused if the disk has no room for it.
  absl::StatusOr<SsdBudget> PlanBudget(Bytes total, Bytes min_free) const;
  absl::Status CheckReserveNow() const { return files_->CheckReserve(); }
  absl::Status SaveGenerations(Manifest manifest) const;
  void RemoveDamagedIndex() const;
  Bytes DiskUsage() const;

  void SetLimits(const SsdBudget& budget, Bytes min_free);
  Bytes min_free() const { return files_->min_free(); }
  Bytes addresses() const { return files_->addresses(); }

  // Never waits for the disk.
  SsdActivity activity() const;
  SsdBudget budget() const;
  const Mode& mode() const { return mode_; }
  // As it was at start-up.
  const Manifest& manifest() const { return directories_.manifest; }
  // Why stored data had to be discarded at start-up, if it was.
  const std::string& warning() const { return directories_.warning; }

 private:
  SsdStore(Directories directories, SsdBudget budget, std::unique_ptr<IoBackend> backend, Mode mode,
           std::byte* memory, ThreadPool& cpu);
  absl::Status OpenIndex();
  absl::Status Commit(std::span<const IndexChange> changes);
  void MeasureIndex();
  // In ssd_transfers.cc.
  absl::Status DecodeAndVerify(const SegmentIo& io, uint64_t checksum, Timings& timings);
  void PrepareAndWrite(SegmentIo io, Time ordered, Done done);

  Directories directories_;
  mutable Mutex budget_mutex_;
  SsdBudget budget_ ABSL_GUARDED_BY(budget_mutex_);
  Mode mode_;
  SsdCodec codec_ = SsdCodec::kNone;
  std::byte* const memory_;
  ThreadPool& cpu_;
  std::unique_ptr<IoBackend> backend_;
  IoScheduler scheduler_;
  std::unique_ptr<DataFiles> files_;
  Mutex index_mutex_;  // Held while waiting for the disk.
  std::unique_ptr<SsdIndex> index_;
  std::atomic<bool> checking_reserve_ = false;
  std::atomic<uint64_t> unallocated_in_flight_ = 0;
  std::atomic<uint64_t> commits_ = 0;
  std::atomic<uint64_t> committing_ = 0;
  std::atomic<Time> committing_since_{};
  std::atomic<Bytes> index_files_;
  // Growing a file waits for the disk, which a thread that copies for warm hits must never do.
  ThreadPool grower_{"kvtier-grow", 1};
  std::optional<Committer> committer_;
};

}  // namespace kvtier
