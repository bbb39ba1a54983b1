#include "storage/ssd/ssd_store.h"

#include <algorithm>

#include "base/errors.h"
#include "storage/ssd/index.h"

namespace kvtier {
namespace {

std::unique_ptr<IoBackend> ChooseBackend(const SsdConfig& config, SsdStore::Mode& mode) {
  if (config.io_uring) {
    absl::StatusOr<std::unique_ptr<IoBackend>> uring = MakeUringBackend();
    mode.io_uring = uring.ok();
    if (uring.ok()) return *std::move(uring);
    mode.fallback_reason = Message(uring.status());
  }
  return MakePlainBackend();
}

}  // namespace

SsdStore::SsdStore(Directories directories, SsdBudget budget, std::unique_ptr<IoBackend> backend,
                   Mode mode, std::byte* memory, ThreadPool& cpu)
    : directories_(std::move(directories)),
      budget_(budget),
      mode_(std::move(mode)),
      memory_(memory),
      cpu_(cpu),
      backend_(std::move(backend)),
      scheduler_(*backend_) {}

SsdStore::~SsdStore() {
  grower_.Join();
  committer_.reset();
  backend_.reset();  // Its threads may still be on their way out of the scheduler.
}

absl::StatusOr<std::unique_ptr<SsdStore>> SsdStore::Open(const SsdConfig& config, std::byte* memory,
                                                         ThreadPool& cpu) {
  KVTIER_ASSIGN_OR_RETURN(const SsdBudget budget,
                          SsdBudget::Divide(config.budget, config.directories.size()));
  KVTIER_ASSIGN_OR_RETURN(Directories directories, Directories::Open(config));
  Mode mode;
  std::unique_ptr<IoBackend> backend = ChooseBackend(config, mode);
  if (config.wrap_backend) backend = config.wrap_backend(std::move(backend));

  std::unique_ptr<SsdStore> store(
      new SsdStore(std::move(directories), budget, std::move(backend), mode, memory, cpu));
  KVTIER_ASSIGN_OR_RETURN(store->files_, DataFiles::Open({store->directories_.paths, budget.data,
                                                          config.min_free, config.direct_io},
                                                         *store->backend_));
  store->codec_ = config.codec;
  const std::string& refusal = store->files_->direct_refusal();
  store->mode_.direct_io = config.direct_io && refusal.empty();
  if (!refusal.empty())
    store->mode_.fallback_reason += (mode.fallback_reason.empty() ? "" : "; ") + refusal;
  KVTIER_RETURN_IF_ERROR(store->OpenIndex());
  return store;
}

absl::Status SsdStore::OpenIndex() {
  const std::string path = directories_.paths.front() / kIndexFileName;
  const std::string aside = directories_.paths.front() / kDamagedIndexFileName;
  absl::StatusOr<std::unique_ptr<SsdIndex>> index = SsdIndex::Open(path, budget());
  // SQLite's check takes a failed read for damage.
  if (absl::IsDataLoss(index.status())) index = SsdIndex::Open(path, budget());
  if (absl::IsDataLoss(index.status())) {
    directories_.warning = fmt::format("the SSD tier starts empty: {}; it is set aside as {}",
                                       Message(index.status()), aside);
    std::remove((path + "-wal").c_str());
    if (std::rename(path.c_str(), aside.c_str()) != 0)
      return SystemError(errno, "cannot set {} aside", path);
    index = SsdIndex::Open(path, budget());
  }
  KVTIER_ASSIGN_OR_RETURN(index_, std::move(index));
  KVTIER_ASSIGN_OR_RETURN(const SsdBudget rest, PlanBudget(budget().total, min_free()));
  SetLimits(rest, min_free());
  return absl::OkStatus();
}

absl::Status SsdStore::Recover(const RecordFilters& filters, Committer::Report report_commits) {
  size_t dropped = 0;
  KVTIER_RETURN_IF_ERROR(index_->Recover(
      {[&](const NamespaceRecord& record) {
         if (record.generation == manifest().GenerationOf(record.model))
           filters.offer_namespace(record);
       },
       [&](const SegmentRecord& record) {
         const bool kept = files_->Cover(record.extents) && filters.keep_segment(record);
         dropped += kept ? 0 : 1;
         return kept;
       }}));
  if (dropped > 0)
    directories_.warning = fmt::format(
        "dropped {} stored segments that are outdated, damaged, or beyond --ssd, --ram or "
        "--max-segments",
        dropped);
  MeasureIndex();
  committer_.emplace([this](std::span<const IndexChange> changes) { return Commit(changes); },
                     std::move(report_commits));
  return absl::OkStatus();
}

absl::Status SsdStore::Commit(std::span<const IndexChange> changes) {
  const auto lists_new_data = [](const IndexChange& change) {
    return std::holds_alternative<SegmentRecord>(change);
  };
  committing_since_ = Clock::now();
  committing_ = changes.size();
  absl::Status status = std::any_of(changes.begin(), changes.end(), lists_new_data)
                            ? files_->Sync()
                            : absl::OkStatus();
  if (const Lock lock(index_mutex_); status.ok()) status = index_->Commit(changes);
  committing_ = 0;
  ++commits_;
  MeasureIndex();
  return status;
}

void SsdStore::MeasureIndex() {
  Bytes total;
  for (const char* suffix : {"", "-wal"}) {
    std::error_code missing;
    const Bytes size(std::filesystem::file_size(
        directories_.paths.front() / (kIndexFileName + std::string(suffix)), missing));
    if (!missing) total += size;
  }
  index_files_ = total;
}

SsdActivity SsdStore::activity() const {
  SsdActivity activity = scheduler_.activity();
  activity.syncs = files_->syncs();
  activity.allocations = files_->allocations();
  activity.commits = commits_;
  activity.committing = committing_;
  activity.committing_since = committing_since_;
  activity.index_files = index_files_;
  return activity;
}

}  // namespace kvtier
