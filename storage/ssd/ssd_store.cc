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

// Without them, the next Open would discard files that are whole.
void RestoreManifests(const Directories& directories) {
  Manifest manifest = directories.manifest;
  for (uint32_t i = 0; i < directories.paths.size(); ++i) {
    manifest.directory_number = i;
    if (const auto found = ReadManifest(directories.paths[i]); found.ok() && !*found)
      WriteManifest(directories.paths[i], manifest).IgnoreError();
  }
}

}  // namespace

SsdStore::SsdStore(const SsdConfig& config, SsdBudget budget, std::byte* memory, ThreadPool& cpu,
                   Committer::Report report_commits)
    : config_(config),
      report_commits_(std::move(report_commits)),
      memory_(memory),
      cpu_(cpu),
      backend_(ChooseBackend(config, backend_mode_)),
      scheduler_(*backend_),
      budget_(budget),
      min_free_(config.min_free),
      mode_(backend_mode_) {}

SsdStore::~SsdStore() {
  grower_.Join();
  Close();
  backend_.reset();  // Its threads may still be on their way out of the scheduler.
}

absl::StatusOr<std::unique_ptr<SsdStore>> SsdStore::Create(const SsdConfig& config,
                                                           std::byte* memory, ThreadPool& cpu,
                                                           Committer::Report report_commits) {
  KVTIER_ASSIGN_OR_RETURN(const SsdBudget budget,
                          SsdBudget::Divide(config.budget, config.directories.size()));
  return std::unique_ptr<SsdStore>(
      new SsdStore(config, budget, memory, cpu, std::move(report_commits)));
}

// Once a disk is unmounted, its path leads to the disk beneath, where nobody wants a new store.
absl::Status SsdStore::CheckSameDisks() const {
  for (size_t i = 0; i < devices_.size(); ++i) {
    const std::string& directory = config_.directories[i];
    if (DeviceOf(directory) == devices_[i] || ReadManifest(directory).value_or(std::nullopt))
      continue;
    return Error(Code::kUnavailable,
                 "{} is on another file system than before; mount its disk again, or restart "
                 "kvtierd to begin a store there",
                 directory);
  }
  return absl::OkStatus();
}

absl::Status SsdStore::Open() {
  KVTIER_RETURN_IF_ERROR(CheckSameDisks());
  SsdConfig present = config_;
  present.budget = budget().total;
  KVTIER_ASSIGN_OR_RETURN(Directories directories, Directories::Open(present));
  // A default may have been chosen while the disk was away, and must not cut the store down.
  if (!config_.may_shrink && devices_.empty() && present.budget == config_.budget) {
    Bytes data;
    for (const fs::path& path : directories.paths) {
      const fs::path file = path / kDataFileName;
      data += std::min(AllocatedSize(file), FileState::Of(file).value_or(FileState()).size);
    }
    const size_t count = directories.paths.size();
    if (data > budget().data) {
      KVTIER_ASSIGN_OR_RETURN(const SsdBudget raised,
                              SsdBudget::Divide(BudgetThatKeeps(data, data, count), count));
      SetLimits(raised, min_free());
    }
  }
  KVTIER_ASSIGN_OR_RETURN(
      std::unique_ptr<DataFiles> files,
      DataFiles::Open({directories.paths, budget().data, min_free(), config_.direct_io, &counts_},
                      *backend_));
  warning_ = directories.warning;
  devices_.clear();
  for (const std::string& directory : config_.directories) devices_.push_back(DeviceOf(directory));

  const Lock index_lock(index_mutex_);
  {
    const Lock lock(mutex_);
    mode_ = backend_mode_;
    if (const std::string& refusal = files->direct_refusal(); !refusal.empty()) {
      mode_.direct_io = false;
      mode_.fallback_reason += (mode_.fallback_reason.empty() ? "" : "; ") + refusal;
    }
    directories_ = std::make_shared<Directories>(std::move(directories));
    files_ = std::move(files);
  }
  KVTIER_RETURN_IF_ERROR(OpenIndex());
  KVTIER_ASSIGN_OR_RETURN(const SsdBudget rest, PlanBudget(budget().total, min_free()));
  SetLimits(rest, min_free());
  committer_.emplace([this](std::span<const IndexChange> changes) { return Commit(changes); },
                     report_commits_);
  return absl::OkStatus();
}

std::array<fs::path, 2> SsdStore::IndexPaths() const {
  const fs::path index = directories_->paths.front() / kIndexFileName;
  return {index, index.string() + "-wal"};
}

absl::Status SsdStore::OpenIndex() {
  const auto [path, log] = IndexPaths();
  const fs::path aside = directories_->paths.front() / kDamagedIndexFileName;
  absl::StatusOr<std::unique_ptr<SsdIndex>> index = SsdIndex::Open(path, budget());
  // SQLite's check takes a failed read for damage.
  if (absl::IsDataLoss(index.status())) index = SsdIndex::Open(path, budget());
  if (absl::IsDataLoss(index.status())) {
    warning_ = fmt::format("the SSD tier starts empty: {}; it is set aside as {}",
                           Message(index.status()), aside.string());
    std::remove(log.c_str());
    if (std::rename(path.c_str(), aside.c_str()) != 0)
      return SystemError(errno, "cannot set {} aside", path.string());
    index = SsdIndex::Open(path, budget());
  }
  KVTIER_RETURN_IF_ERROR(Within(path.parent_path().string(), index.status()));
  KVTIER_ASSIGN_OR_RETURN(index_states_[0], FileState::Of(path));
  KVTIER_ASSIGN_OR_RETURN(index_states_[1], FileState::Of(log));
  index_ = *std::move(index);
  loss_ = absl::OkStatus();
  return absl::OkStatus();
}

absl::Status SsdStore::Recover(const RecordFilters& filters) {
  size_t dropped = 0;
  const auto keep_segment = [&](const SegmentRecord& record) {
    const bool kept = files_->Cover(record.extents) && filters.keep_segment(record);
    dropped += kept ? 0 : 1;
    return kept;
  };
  KVTIER_RETURN_IF_ERROR(WithIndex([&](SsdIndex& index) {
    return index.Recover({filters.offer_namespace, keep_segment});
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
  if (index_ && CheckIndexFiles().ok() && files_->CheckStillThere().ok())
    RestoreManifests(*directories_);
  index_.reset();
  // Its rows would pass for good ones beside whatever has taken the data file's place.
  if (std::exchange(index_outlived_data_, false)) {
    for (const fs::path& path : IndexPaths()) std::remove(path.c_str());
  }
  index_files_ = Bytes(0);
  // Closing a file can wait for the disk, so they go after the lock.
  std::shared_ptr<const Directories> directories;
  std::shared_ptr<DataFiles> files;
  const Lock lock(mutex_);
  directories.swap(directories_);
  files.swap(files_);
}

absl::Status SsdStore::CheckIndexFiles() {
  const std::array<fs::path, 2> paths = IndexPaths();
  for (size_t i = 0; i < paths.size(); ++i)
    KVTIER_RETURN_IF_ERROR(index_states_[i].CheckStillAt(paths[i]));
  return absl::OkStatus();
}

absl::Status SsdStore::CheckIntact() {
  if (!OpenDirectories()) return absl::UnavailableError("the store is closed");
  const Lock lock(index_mutex_);
  if (!index_) return absl::UnavailableError("the store is closed");
  const absl::Status data = files_->CheckStillThere();
  const absl::Status index = CheckIndexFiles();
  index_outlived_data_ = index_outlived_data_ || (absl::IsDataLoss(data) && index.ok());
  for (const absl::Status& status :
       {files_->sync_failure(), data, index, directories_->CheckManifests()})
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
    return std::holds_alternative<SegmentRecord>(change);
  };
  committing_since_ = Clock::now();
  committing_ = changes.size();
  absl::Status status = std::any_of(changes.begin(), changes.end(), lists_new_data)
                            ? files_->Sync()
                            : absl::OkStatus();
  if (status.ok()) status = WithIndex([&](SsdIndex& index) { return index.Commit(changes); });
  committing_ = 0;
  ++commits_;
  return status;
}

std::shared_ptr<const Directories> SsdStore::OpenDirectories() const {
  const Lock lock(mutex_);
  return directories_;
}

std::shared_ptr<DataFiles> SsdStore::OpenFiles() const {
  const Lock lock(mutex_);
  return files_;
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
