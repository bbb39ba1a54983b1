#include "storage/ssd/ssd_store.h"

#include <algorithm>

#include "base/errors.h"
#include "storage/small_file.h"
#include "storage/ssd/index.h"

namespace kvtier {
namespace {

namespace fs = std::filesystem;

std::unique_ptr<IoBackend> ChooseBackend(const SsdConfig& config, SsdStore::Mode& mode) {
  absl::StatusOr<std::unique_ptr<IoBackend>> uring = nullptr;
  if (config.io_uring) uring = MakeUringBackend();
  mode = {config.io_uring && uring.ok(), config.direct_io, std::string(Message(uring.status()))};
  std::unique_ptr<IoBackend> backend = mode.io_uring ? *std::move(uring) : MakePlainBackend();
  return config.wrap_backend ? config.wrap_backend(std::move(backend)) : std::move(backend);
}

dev_t DeviceOf(const fs::path& directory) {
  return FileState::Of(NearestExisting(directory)).value_or(FileState()).device;
}

// Without its manifest, the next Open would discard files that are whole.
void RestoreManifest(const Directory& directory) {
  if (const auto found = ReadManifest(directory.path); found.ok() && !*found)
    WriteManifest(directory.path, directory.manifest).IgnoreError();
}

}  // namespace

SsdStore::SsdStore(const SsdConfig& config, std::string directory, std::byte* memory,
                   CopyThreads& cpu, Committer::Report report_commits)
    : config_(config),
      directory_(std::move(directory)),
      report_commits_(std::move(report_commits)),
      memory_(memory),
      cpu_(cpu),
      backend_(ChooseBackend(config, backend_mode_)),
      scheduler_(*backend_),
      budget_(SsdBudget::Divide(config.budget / config.directories.size(), config.budget)),
      min_free_(config.min_free),
      mode_(backend_mode_) {}

SsdStore::~SsdStore() {
  grower_.Join();
  Close();
  backend_.reset();  // Its threads may still be on their way out of the scheduler.
}

// Once a disk is unmounted, its path leads to the disk beneath, where nobody wants a new store.
absl::Status SsdStore::CheckSameDisk() const {
  if (!device_ || DeviceOf(directory_) == device_ ||
      ReadManifest(directory_).value_or(std::nullopt))
    return absl::OkStatus();
  return Error(Code::kUnavailable,
               "{} is on another file system than before; mount its disk again, or restart kvtierd "
               "to begin a store there",
               directory_);
}

absl::Status SsdStore::Open() {
  KVTIER_RETURN_IF_ERROR(CheckSameDisk());
  KVTIER_ASSIGN_OR_RETURN(
      Directory directory,
      Directory::Open(directory_, config_.may_shrink ? budget().total : Bytes(0)));
  KVTIER_ASSIGN_OR_RETURN(
      std::unique_ptr<DataFile> files,
      DataFile::Open({directory_, budget().data, min_free(), config_.direct_io, &counts_},
                     *backend_));
  warning_ = directory.was_emptied ? "starts empty: its manifest is missing or damaged" : "";
  device_ = DeviceOf(directory_);
  scheduler_.SetDepth(QueueDepthOf(*device_));

  const Lock index_lock(index_mutex_);
  {
    const Lock lock(mutex_);
    mode_ = backend_mode_;
    if (const std::string& refusal = files->direct_refusal(); !refusal.empty()) {
      mode_.direct_io = false;
      mode_.fallback_reason += (mode_.fallback_reason.empty() ? "" : "; ") + refusal;
    }
    open_directory_ = std::make_shared<Directory>(std::move(directory));
    data_ = std::move(files);
  }
  KVTIER_RETURN_IF_ERROR(OpenIndex());
  set_aside_ = AllocatedSize(fs::path(directory_) / kDamagedIndexFileName);
  committer_.emplace([this](std::span<const IndexChange> changes) { return Commit(changes); },
                     report_commits_);
  return absl::OkStatus();
}

std::array<fs::path, 2> SsdStore::IndexPaths() const {
  const fs::path index = open_directory_->path / kIndexFileName;
  return {index, index.string() + "-wal"};
}

absl::Status SsdStore::OpenIndex() {
  ResumeErasure();
  auto index = SsdIndex::OpenOrSetAside(IndexPaths()[0], budget(), warning_);
  KVTIER_RETURN_IF_ERROR(Within(open_directory_->path.string(), index.status()));
  return Adopt(*std::move(index));
}

absl::Status SsdStore::Adopt(std::unique_ptr<SsdIndex> index) {
  const auto [path, log] = IndexPaths();
  KVTIER_ASSIGN_OR_RETURN(index_states_[0], FileState::Of(path));
  KVTIER_ASSIGN_OR_RETURN(index_states_[1], FileState::Of(log));
  index_ = std::move(index);
  loss_ = absl::OkStatus();
  return absl::OkStatus();
}

absl::Status SsdStore::Recover(const RecordFilters& filters) {
  size_t dropped = 0;
  const auto keep_segment = [&](const SegmentRecord& record) {
    const bool kept = data_->Cover(record.extents) && filters.keep_segment(record);
    dropped += kept ? 0 : 1;
    return kept;
  };
  KVTIER_RETURN_IF_ERROR(WithIndex([&](SsdIndex& index) {
    return index.Recover({filters.offer_namespace, keep_segment, filters.offer_learned});
  }));
  if (dropped > 0)
    warning_ = fmt::format(
        "dropped {} stored segments that are outdated, damaged, or beyond --ssd, --ram or "
        "--max-segments",
        dropped);
  return absl::OkStatus();
}

void SsdStore::Close() {
  committer_.reset();
  const Lock index_lock(index_mutex_);
  if (index_ && CheckIndexFiles().ok() && data_->CheckStillThere().ok())
    RestoreManifest(*open_directory_);
  index_.reset();
  // Its rows would pass for good ones beside whatever has taken the data file's place.
  if (std::exchange(index_outlived_data_, false)) {
    for (const fs::path& path : IndexPaths()) std::remove(path.c_str());
  }
  index_files_ = Bytes(0);
  // Closing a file can wait for the disk, so they go after the lock.
  std::shared_ptr<const Directory> directory;
  std::shared_ptr<DataFile> files;
  const Lock lock(mutex_);
  directory.swap(open_directory_);
  files.swap(data_);
}

absl::Status SsdStore::CheckIndexFiles() {
  const std::array<fs::path, 2> paths = IndexPaths();
  for (size_t i = 0; i < paths.size(); ++i)
    KVTIER_RETURN_IF_ERROR(index_states_[i].CheckStillAt(paths[i]));
  return absl::OkStatus();
}

absl::Status SsdStore::CheckIntact() {
  if (!OpenDirectory()) return absl::UnavailableError("the store is closed");
  const Lock lock(index_mutex_);
  if (!index_) return absl::UnavailableError("the store is closed");
  const absl::Status data = data_->CheckStillThere();
  const absl::Status index = CheckIndexFiles();
  index_outlived_data_ = index_outlived_data_ || (absl::IsDataLoss(data) && index.ok());
  for (const absl::Status& status :
       {data_->sync_failure(), data, index, open_directory_->CheckManifest()})
    loss_.Update(status);
  return loss_;
}

absl::Status SsdStore::WithIndex(absl::FunctionRef<absl::Status(SsdIndex&)> change) {
  const Lock lock(index_mutex_);
  loss_.Update(CheckIndexFiles());
  KVTIER_RETURN_IF_ERROR(loss_);
  absl::Status status = change(*index_);
  const std::array<fs::path, 2> paths = IndexPaths();
  for (size_t i = 0; i < paths.size(); ++i)
    index_states_[i].size = FileState::Of(paths[i]).value_or(FileState()).size;
  index_files_ = index_states_[0].size + index_states_[1].size;
  return status;
}

absl::Status SsdStore::Commit(std::span<const IndexChange> changes) {
  const auto lists_new_data = [](const IndexChange& change) {
    return std::holds_alternative<SegmentRecord>(change) ||
           std::holds_alternative<SetExtents>(change);
  };
  committing_since_ = Clock::now();
  committing_ = changes.size();
  absl::Status status = std::any_of(changes.begin(), changes.end(), lists_new_data)
                            ? data_->Sync()
                            : absl::OkStatus();
  if (status.ok()) status = WithIndex([&](SsdIndex& index) { return index.Commit(changes); });
  committing_ = 0;
  ++commits_;
  return status;
}

std::shared_ptr<const Directory> SsdStore::OpenDirectory() const {
  const Lock lock(mutex_);
  return open_directory_;
}

std::shared_ptr<DataFile> SsdStore::OpenData() const {
  const Lock lock(mutex_);
  return data_;
}

SsdStore::Mode SsdStore::mode() const {
  const Lock lock(mutex_);
  return mode_;
}

SsdActivity SsdStore::activity() const {
  SsdActivity activity = scheduler_.activity();
  activity.syncs = counts_.syncs;
  activity.allocations = counts_.allocations;
  activity.commits = commits_;
  activity.committing = committing_;
  activity.committing_since = committing_since_;
  activity.index_files = index_files_;
  return activity;
}

}  // namespace kvtier
