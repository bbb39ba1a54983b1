// The half of SsdStore that watches the disk and changes its limits.
#include <future>

#include "base/errors.h"
#include "base/size_text.h"
#include "storage/ssd/index.h"
#include "storage/ssd/ssd_store.h"

namespace kvtier {

void SsdStore::CheckReserve(Answer answer) {
  if (checking_reserve_.exchange(true)) return;
  grower_.Post([this, answer = std::move(answer)]() mutable {
    answer(files_->CheckReserve());
    checking_reserve_ = false;
  });
}

void SsdStore::Probe(Answer answer) {
  grower_.Post([this, answer = std::move(answer)]() mutable {
    alignas(kPageSize.count()) std::array<std::byte, kPageSize.count()>
        page;  // NOLINT(*-member-init)
    const ExtentList first = {{Bytes(0), kPageSize}};
    absl::Status status = files_->Sync();
    if (status.ok() && files_->Cover(first)) {
      std::promise<absl::Status> promise;
      std::future<absl::Status> read = promise.get_future();
      scheduler_.Enqueue(IoOp::kRead, files_->Pieces(first, page.data(), first),
                         [promise = std::move(promise)](const IoResult& result) mutable {
                           promise.set_value(result.status);
                         });
      scheduler_.Dispatch();
      status = read.get();
    }
    // A file that someone has cut short has lost segments, but the disk works.
    answer(absl::IsDataLoss(status) ? absl::OkStatus() : status);
  });
}

void SsdStore::Resize(ExtentList holes, Bytes solid_below, bool compact, Answer answer) {
  grower_.Post([=, this, holes = std::move(holes), answer = std::move(answer)]() mutable {
    absl::Status status = files_->Resize(std::move(holes), solid_below);
    {
      const Lock lock(index_mutex_);
      status.Update(index_->Resize(budget(), compact));
    }
    MeasureIndex();
    answer(status);
  });
}

absl::StatusOr<SsdBudget> SsdStore::PlanBudget(Bytes total, Bytes min_free) const {
  const size_t count = directories_.paths.size();
  const Bytes used = DiskUsage();
  for (size_t i = 0; i < count && total > std::max(budget().total, used); ++i) {
    KVTIER_ASSIGN_OR_RETURN(const Bytes free, FreeSpace(directories_.locks[i].get()));
    if ((total - used) / count > free - std::min(free, min_free)) {
      return Invalid(
          "--ssd {} needs {} more than the store has, and the disk has {} free with --min-free {}; "
          "lower it",
          FormatSize(total), FormatSize((total - used) / count), FormatSize(free),
          FormatSize(min_free));
    }
  }
  const Bytes set_aside = AllocatedSize(directories_.paths.front() / kDamagedIndexFileName);
  if (set_aside <= total / 8) return SsdBudget::Divide(total, count, set_aside);
  KVTIER_ASSIGN_OR_RETURN(const SsdBudget whole, SsdBudget::Divide(total, count));
  RemoveDamagedIndex();
  return whole;
}

void SsdStore::RemoveDamagedIndex() const {
  std::remove((directories_.paths.front() / kDamagedIndexFileName).c_str());
}

// Only the first directory's generations count.
absl::Status SsdStore::SaveGenerations(Manifest manifest) const {
  manifest.directory_number = 0;
  return WriteManifest(directories_.paths.front(), manifest);
}

Bytes SsdStore::DiskUsage() const {
  Bytes total;
  for (const std::filesystem::path& directory : directories_.paths) {
    std::error_code unreadable;
    total += AllocatedSize(directory);
    for (const auto& entry : std::filesystem::directory_iterator(directory, unreadable))
      total += AllocatedSize(entry.path());
  }
  return total;
}

SsdBudget SsdStore::budget() const {
  const Lock lock(budget_mutex_);
  return budget_;
}

void SsdStore::SetLimits(const SsdBudget& budget, Bytes min_free) {
  files_->set_min_free(min_free);
  const Lock lock(budget_mutex_);
  budget_ = budget;
}

}  // namespace kvtier
