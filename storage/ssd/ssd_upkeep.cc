// The half of SsdStore that watches the disk and changes its limits.
#include <future>

#include "base/errors.h"
#include "base/size_text.h"
#include "storage/ssd/index.h"
#include "storage/ssd/ssd_store.h"

namespace kvtier {
namespace {

constexpr Bytes kMoveStep = MiB(4);

struct alignas(kPageSize.count()) Page {
  std::array<std::byte, kPageSize.count()> bytes;
};

}  // namespace

absl::Status SsdStore::CheckReserve() const {
  const std::shared_ptr<DataFiles> files = OpenFiles();
  return files ? files->CheckReserve() : absl::OkStatus();
}

absl::Status SsdStore::TransferAndWait(IoOp op, const ExtentList& on_disk, std::byte* memory) {
  std::promise<absl::Status> promise;
  std::future<absl::Status> done = promise.get_future();
  scheduler_.Enqueue(op, files_->Pieces(on_disk, memory, {{Bytes(0), TotalSize(on_disk)}}),
                     [promise = std::move(promise)](const IoResult& result) mutable {
                       promise.set_value(result.status);
                     });
  scheduler_.Dispatch();
  return done.get();
}

void SsdStore::Probe(Answer answer) {
  grower_.Post([this, answer = std::move(answer)]() mutable {
    Page page{};
    const ExtentList first = {{Bytes(0), kPageSize}};
    absl::Status status = files_->Sync();
    if (status.ok() && files_->Cover(first))
      status = TransferAndWait(IoOp::kRead, first, page.bytes.data());
    answer(status);
  });
}

void SsdStore::Move(std::vector<SsdMove> moves, Answer answer) {
  grower_.Post([this, moves = std::move(moves), answer = std::move(answer)]() mutable {
    std::vector<Page> buffer(kMoveStep / kPageSize);
    auto* memory = reinterpret_cast<std::byte*>(buffer.data());
    absl::Status status;
    for (const SsdMove& move : moves) {
      const Bytes total = TotalSize(move.from);
      for (Bytes done; done < total && status.ok(); done += kMoveStep) {
        const Bytes size = std::min(kMoveStep, total - done);
        status = TransferAndWait(IoOp::kRead, PartOf(move.from, done, size), memory);
        if (status.ok())
          status = TransferAndWait(IoOp::kWrite, PartOf(move.to, done, size), memory);
      }
    }
    answer(status);
  });
}

void SsdStore::Resize(ExtentList holes, Bytes solid_below, bool compact, Answer answer) {
  grower_.Post([=, this, holes = std::move(holes), answer = std::move(answer)]() mutable {
    absl::Status status = files_->Resize(std::move(holes), solid_below);
    status.Update(WithIndex([&](SsdIndex& index) { return index.Resize(budget(), compact); }));
    answer(status);
  });
}

absl::StatusOr<SsdBudget> SsdStore::PlanBudget(Bytes total, Bytes min_free) const {
  const size_t count = config_.directories.size();
  const std::shared_ptr<const Directories> directories = OpenDirectories();
  if (!directories) return SsdBudget::Divide(total, count);
  const Bytes used = DiskUsage();
  for (size_t i = 0; i < count && total > std::max(budget().total, used); ++i) {
    KVTIER_ASSIGN_OR_RETURN(const Bytes free, FreeSpace(directories->locks[i].get()));
    if ((total - used) / count > free - std::min(free, min_free)) {
      return Invalid(
          "--ssd {} needs {} more than the store has, and the disk has {} free with --min-free {}; "
          "lower it",
          FormatSize(total), FormatSize((total - used) / count), FormatSize(free),
          FormatSize(min_free));
    }
  }
  const Bytes set_aside = AllocatedSize(directories->paths.front() / kDamagedIndexFileName);
  if (set_aside <= total / 8) return SsdBudget::Divide(total, count, set_aside);
  KVTIER_ASSIGN_OR_RETURN(const SsdBudget whole, SsdBudget::Divide(total, count));
  RemoveDamagedIndex();
  return whole;
}

void SsdStore::RemoveDamagedIndex() const {
  if (const std::shared_ptr<const Directories> directories = OpenDirectories())
    std::remove((directories->paths.front() / kDamagedIndexFileName).c_str());
}

// Only the first directory's generations count.
absl::Status SsdStore::SaveGenerations(const Generations& generations) {
  const std::shared_ptr<const Directories> directories = OpenDirectories();
  if (!directories) return absl::OkStatus();
  const Lock lock(manifest_mutex_);
  KVTIER_ASSIGN_OR_RETURN(std::optional<Manifest> manifest,
                          ReadManifest(directories->paths.front()));
  // Any other manifest is not this store's to write.
  if (!manifest || manifest->store_id != directories->manifest.store_id) return absl::OkStatus();
  Generations merged = generations;
  merged.Merge(manifest->generations);
  merged = merged.Latest(kMostModelsInManifest);
  if (std::exchange(manifest->generations, merged) == merged) return absl::OkStatus();
  return WriteManifest(directories->paths.front(), *manifest);
}

Bytes SsdStore::DiskUsage() const {
  namespace fs = std::filesystem;
  Bytes total;
  if (!OpenDirectories()) return total;
  for (const std::string& directory : config_.directories) {
    total += AllocatedSize(directory);
    std::error_code unreadable;
    for (fs::directory_iterator next(directory, unreadable); next != fs::directory_iterator();
         next.increment(unreadable))
      total += AllocatedSize(next->path());
  }
  return total;
}

SsdBudget SsdStore::budget() const {
  const Lock lock(mutex_);
  return budget_;
}

Bytes SsdStore::min_free() const {
  const Lock lock(mutex_);
  return min_free_;
}

void SsdStore::SetLimits(const SsdBudget& budget, Bytes min_free) {
  const Lock lock(mutex_);
  budget_ = budget;
  min_free_ = min_free;
  if (files_) files_->set_min_free(min_free);
}

}  // namespace kvtier
