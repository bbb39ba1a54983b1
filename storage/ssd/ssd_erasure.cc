// The part of SsdStore that removes what a cleared tenant has left behind in the files.
#include "base/errors.h"
#include "storage/small_file.h"
#include "storage/ssd/index.h"
#include "storage/ssd/ssd_store.h"

namespace kvtier {
namespace {

constexpr const char* kErasedFileName = "kvtier.manifest.erased";
constexpr const char* kIndexCopyName = "kvtier.index.copy";

struct alignas(kPageSize.count()) Zeros {
  std::array<std::byte, MiB(4).count()> bytes{};
};

void RemoveIndexCopy(const std::filesystem::path& directory) {
  for (const char* suffix : {"", "-journal"})
    std::remove((directory / kIndexCopyName).concat(suffix).c_str());
}

}  // namespace

void SsdStore::ResumeErasure() {
  const std::filesystem::path& directory = open_directory_->path;
  RemoveIndexCopy(directory);
  const std::string note =
      ReadSmallFile(directory / kErasedFileName).value_or(std::nullopt).value_or("");
  erased_ = std::strtoull(note.c_str(), nullptr, 10);
}

absl::Status SsdStore::NoteErased(uint64_t tenant_clears) {
  const std::shared_ptr<const Directory> directory = OpenDirectory();
  if (!directory) return absl::UnavailableError("the store is closed");
  KVTIER_RETURN_IF_ERROR(
      ReplaceSmallFile(directory->path / kErasedFileName, std::to_string(tenant_clears)));
  erased_ = tenant_clears;
  return absl::OkStatus();
}

absl::Status SsdStore::EraseRemains(const ExtentList& holes) {
  RemoveDamagedIndex();
  if (!data_->can_punch()) KVTIER_RETURN_IF_ERROR(Overwrite(holes));
  KVTIER_RETURN_IF_ERROR(data_->Sync());
  return ReplaceIndex();
}

absl::Status SsdStore::Overwrite(const ExtentList& holes) {
  const auto zeros = std::make_unique<Zeros>();
  const Bytes step(zeros->bytes.size());
  for (const Extent& hole : holes) {
    const Bytes end = std::min(hole.end(), data_->size());
    for (Bytes at = hole.offset; at < end; at += step) {
      if (abandons_erasure_) return absl::CancelledError("the daemon is stopping");
      KVTIER_RETURN_IF_ERROR(
          TransferAndWait(IoOp::kWrite, {{at, std::min(step, end - at)}}, zeros->bytes.data()));
    }
  }
  return absl::OkStatus();
}

// SQLite's secure_delete would not do: it cannot reach rows that were erased before it was turned
// on.
absl::Status SsdStore::ReplaceIndex() {
  const Lock lock(index_mutex_);
  loss_.Update(CheckIndexFiles());
  KVTIER_RETURN_IF_ERROR(loss_);
  const std::filesystem::path& directory = open_directory_->path;
  const std::filesystem::path copy = directory / kIndexCopyName;
  if (absl::Status copied = index_->CopyTo(copy); !copied.ok()) {
    RemoveIndexCopy(directory);
    return copied;
  }
  index_.reset();
  KVTIER_RETURN_IF_ERROR(loss_ = RenameDurably(copy, IndexPaths()[0]));
  // The core counts on the rows, so an index that does not open must not be set aside silently.
  auto index = SsdIndex::Open(IndexPaths()[0], budget());
  return loss_ = index.ok() ? Adopt(*std::move(index)) : index.status();
}

}  // namespace kvtier
