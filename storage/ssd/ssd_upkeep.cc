// The half of SsdStore that watches the disk and changes its limits.
#include <future>

#include "base/errors.h"
#include "base/size_text.h"
#include "storage/ssd/index.h"
#include "storage/ssd/ssd_store.h"

namespace kvtier {
namespace {

constexpr Bytes kMoveStep = MiB(4);
// A damaged index is kept for inspection while it takes no more than this part of the share.
constexpr uint64_t kShareForDamagedIndex = 8;

struct alignas(kPageSize.count()) Page {
  std::array<std::byte, kPageSize.count()> bytes;
};

}  // namespace

absl::Status SsdStore::CheckReserve() const {
  const std::shared_ptr<DataFile> files = OpenData();
  return files ? files->CheckReserve() : absl::OkStatus();
}

absl::Status SsdStore::TransferAndWait(IoOp op, const ExtentList& on_disk, std::byte* memory) {
  std::promise<absl::Status> promise;
  std::future<absl::Status> done = promise.get_future();
  scheduler_.Enqueue(
      op, data_->Pieces(on_disk, memory, {{Bytes(0), TotalSize(on_disk)}}),
      [promise = std::move(promise)](const IoResult& result) mutable {
        promise.set_value(result.status);
      },
      kUpkeepFlow);
  scheduler_.Dispatch();
  return done.get();
}

void SsdStore::Probe(Answer answer) {
  grower_.Post([this, answer = std::move(answer)]() mutable {
    Page page{};
    const ExtentList first = {{Bytes(0), kPageSize}};
    absl::Status status = data_->Sync();
    if (status.ok() && data_->Cover(first))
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

void SsdStore::Resize(ExtentList holes, Bytes solid_below, Reclaim reclaim, Answer answer) {
  grower_.Post([=, this, holes = std::move(holes), answer = std::move(answer)]() mutable {
    if (set_aside_.load() > budget().total / kShareForDamagedIndex) RemoveDamagedIndex();
    absl::Status status = data_->Resize(holes, solid_below);
    status.Update(WithIndex(
        [&](SsdIndex& index) { return index.Resize(budget(), reclaim != Reclaim::kExcess); }));
    if (status.ok() && reclaim == Reclaim::kErase) status = EraseRemains(holes);
    answer(status);
  });
}

absl::Status SsdStore::CheckRoomFor(Bytes share, Bytes min_free) const {
  const std::shared_ptr<const Directory> directory = OpenDirectory();
  const Bytes used = DiskUsage();
  if (!directory || share <= std::max(budget().total, used)) return absl::OkStatus();
  KVTIER_ASSIGN_OR_RETURN(const Bytes free, FreeSpace(directory->lock.get()));
  if (share - used <= free - std::min(free, min_free)) return absl::OkStatus();
  return Invalid("needs {} more than {} has, and the disk has {} free with --min-free {}; lower it",
                 FormatSize(share - used), directory_, FormatSize(free), FormatSize(min_free));
}

void SsdStore::RemoveDamagedIndex() {
  if (const std::shared_ptr<const Directory> directory = OpenDirectory())
    std::remove((directory->path / kDamagedIndexFileName).c_str());
  set_aside_ = Bytes(0);
}

absl::Status SsdStore::SaveGenerations(const Generations& generations) {
  const std::shared_ptr<const Directory> directory = OpenDirectory();
  if (!directory) return absl::OkStatus();
  const Lock lock(manifest_mutex_);
  KVTIER_ASSIGN_OR_RETURN(std::optional<Manifest> manifest, ReadManifest(directory->path));
  // Any other manifest is not this store's to write.
  if (!manifest || manifest->store_id != directory->manifest.store_id) return absl::OkStatus();
  Generations merged = generations;
  merged.Merge(manifest->generations);
  merged = merged.Latest(kMostModelsInManifest);
  if (std::exchange(manifest->generations, merged) == merged) return absl::OkStatus();
  return WriteManifest(directory->path, *manifest);
}

Bytes SsdStore::DiskUsage() const {
  namespace fs = std::filesystem;
  if (!OpenDirectory()) return {};
  Bytes total = AllocatedSize(directory_);
  std::error_code unreadable;
  for (fs::directory_iterator next(directory_, unreadable); next != fs::directory_iterator();
       next.increment(unreadable))
    total += AllocatedSize(next->path());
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

void SsdStore::SetShare(Bytes share, Bytes tier) {
  const Bytes set_aside = set_aside_;
  const Lock lock(mutex_);
  budget_ = SsdBudget::Divide(share, tier,
                              set_aside > share / kShareForDamagedIndex ? Bytes(0) : set_aside);
}

void SsdStore::SetMinFree(Bytes min_free) {
  const Lock lock(mutex_);
  min_free_ = min_free;
  if (data_) data_->set_min_free(min_free);
}

}  // namespace kvtier
