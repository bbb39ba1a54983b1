#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kvtier/results.h"
#include "storage/copy_threads.h"
#include "storage/ssd/budget.h"
#include "storage/ssd/committer.h"
#include "storage/ssd/data_file.h"
#include "storage/ssd/directory.h"
#include "storage/ssd/reclaim.h"
#include "storage/ssd/ssd_config.h"

namespace kvtier {

class SsdIndex;

// One segment's way between memory and the SSD. Both extent lists have its padded size, except that
// an encoded segment is read from fewer pages.
struct SegmentIo {
  SegmentIdentity identity;
  ExtentList in_memory;
  ExtentList on_disk;
  Flow flow;
};

struct SegmentIoResult {
  // kDataLoss if a read found the segment damaged.
  absl::Status status;
  uint64_t checksum = 0;
  Bytes stored;     // How much of `on_disk`, from its start, holds the segment.
  Timings timings;  // Queue, read or write, verify, and the codec.
};

// One store's files: it carries out the transfers and index changes for one directory, with a ring
// and threads of its own. Which extents are free is the cache core's knowledge, not this class's.
// An index change is committed only after the data that was written before it has been synced.
//
// The store is closed until Open, and can be closed and opened again. One thread does that, and
// calls Recover. The rest is thread-safe; the calls from Read to Resize need an open store, and
// must have been answered before it is closed or destroyed.
class SsdStore {
 public:
  using Done = absl::AnyInvocable<void(const SegmentIoResult&)>;

  struct Mode {
    bool io_uring = false;
    bool direct_io = false;
    std::string fallback_reason;
  };

  // Touches no disk, and begins with an equal share of the budget. Transfers count memory offsets
  // from `memory`. Checksums and the codec run on `cpu`. Commits are counted anew from each Open.
  SsdStore(const SsdConfig& config, std::string directory, std::byte* memory, CopyThreads& cpu,
           Committer::Report report_commits);
  ~SsdStore();

  // Call Close after a failure too.
  absl::Status Open();
  // Offers the records that lie within the data file, and erases those that are not kept.
  absl::Status Recover(const RecordFilters& filters);
  // Commits what is left, if it can.
  void Close();
  // Fails once a commit no longer makes anything durable, and until the store is opened again: a
  // file was deleted, replaced or cut short, or a sync has failed. Blocks.
  absl::Status CheckIntact();

  // These describe the latest Open, for the thread that called it.
  const Manifest& manifest() const { return open_directory_->manifest; }
  Bytes addresses() const { return data_->size(); }
  bool can_punch() const { return data_->can_punch(); }
  // Why stored data had to be discarded, if it was; a sentence without its subject.
  const std::string& warning() const { return warning_; }

  // These may wait for the next Dispatch, so that neighbours merge.
  void Read(SegmentIo io, uint64_t checksum, Done done);
  void Write(SegmentIo io, Done done);
  void Dispatch() { scheduler_.Dispatch(); }

  void Change(IndexChange change) { committer_->Add(std::move(change)); }
  void CommitNow() { committer_->Hurry(); }

  // These run in turn on a thread of the store, and answer there.
  using Answer = absl::AnyInvocable<void(const absl::Status&)>;
  void Probe(Answer answer);
  void Move(std::vector<SsdMove> moves, Answer answer);
  // Also applies the latest SetShare to the index.
  void Resize(ExtentList holes, Bytes solid_below, Reclaim reclaim, Answer answer);

  // These block, but leave the disk alone while the store is closed.
  // Fails if `share` is larger than before and the disk has no room for it.
  absl::Status CheckRoomFor(Bytes share, Bytes min_free) const;
  absl::Status CheckReserve() const;
  // Copies the most recently raised generations into the manifest.
  absl::Status SaveGenerations(const Generations& generations);
  // Records that the store holds nothing of the tenants that were cleared up to that value of
  // Generations::TenantClears.
  absl::Status NoteErased(uint64_t tenant_clears);
  void RemoveDamagedIndex();
  Bytes DiskUsage() const;

  // These never wait for the disk.
  void SetShare(Bytes share, Bytes tier);
  // Makes erasures fail soon, for a daemon that is stopping. The next start takes them up again.
  void AbandonErasure() { abandons_erasure_ = true; }
  void SetMinFree(Bytes min_free);
  uint64_t erased() const { return erased_; }  // See NoteErased.
  const std::string& directory() const { return directory_; }
  SsdBudget budget() const;
  Bytes min_free() const;
  Mode mode() const;
  SsdActivity activity() const;

 private:
  absl::Status CheckSameDisk() const;
  absl::Status OpenIndex() ABSL_EXCLUSIVE_LOCKS_REQUIRED(index_mutex_);
  absl::Status Adopt(std::unique_ptr<SsdIndex> index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(index_mutex_);
  absl::Status Commit(std::span<const IndexChange> changes);
  // Runs `change` unless the index's files have been tampered with, and notes their new sizes.
  absl::Status WithIndex(absl::FunctionRef<absl::Status(SsdIndex&)> change);
  absl::Status CheckIndexFiles() ABSL_EXCLUSIVE_LOCKS_REQUIRED(index_mutex_);
  std::array<std::filesystem::path, 2> IndexPaths() const;
  // Null while the store is closed.
  std::shared_ptr<const Directory> OpenDirectory() const;
  std::shared_ptr<DataFile> OpenData() const;
  // In ssd_transfers.cc.
  absl::Status DecodeAndVerify(const SegmentIo& io, uint64_t checksum, Timings& timings);
  struct RunningWrite;
  void StartWrite(SegmentIo io, Time ordered, Done done);
  void Enqueue(const std::shared_ptr<RunningWrite>& write);
  // In ssd_erasure.cc.
  void ResumeErasure();
  absl::Status EraseRemains(const ExtentList& holes);
  absl::Status Overwrite(const ExtentList& holes);
  absl::Status ReplaceIndex();
  // In ssd_upkeep.cc. `memory` is aligned, and as large as `on_disk`.
  absl::Status TransferAndWait(IoOp op, const ExtentList& on_disk, std::byte* memory);

  const SsdConfig config_;
  const std::string directory_;
  const Committer::Report report_commits_;
  std::byte* const memory_;
  CopyThreads& cpu_;
  Mode backend_mode_;
  std::unique_ptr<IoBackend> backend_;
  IoScheduler scheduler_;
  DataFile::Counts counts_;
  std::optional<dev_t> device_;  // Of the directory, once it has been open.
  std::string warning_;

  mutable Mutex mutex_;
  SsdBudget budget_ ABSL_GUARDED_BY(mutex_);
  Bytes min_free_ ABSL_GUARDED_BY(mutex_);
  Mode mode_ ABSL_GUARDED_BY(mutex_);
  // Set under the lock. Whoever knows that the store is open reads them without it.
  std::shared_ptr<const Directory> open_directory_;
  std::shared_ptr<DataFile> data_;

  Mutex manifest_mutex_;
  Mutex index_mutex_;  // Held while waiting for the disk.
  std::unique_ptr<SsdIndex> index_ ABSL_GUARDED_BY(index_mutex_);
  std::array<FileState, 2> index_states_ ABSL_GUARDED_BY(index_mutex_);
  absl::Status loss_ ABSL_GUARDED_BY(index_mutex_);
  bool index_outlived_data_ ABSL_GUARDED_BY(index_mutex_) = false;
  std::atomic<uint64_t> unallocated_in_flight_ = 0;
  std::atomic<bool> abandons_erasure_ = false;
  std::atomic<uint64_t> erased_ = 0;
  std::atomic<uint64_t> commits_ = 0;
  std::atomic<uint64_t> committing_ = 0;
  std::atomic<Time> committing_since_{};
  std::atomic<Bytes> index_files_;
  std::atomic<Bytes> set_aside_;  // What a damaged index takes.
  // Growing a file waits for the disk, which a thread that copies for warm hits must never do.
  ThreadPool grower_{"kvtier-grow", 1};
  std::optional<Committer> committer_;
};

}  // namespace kvtier
