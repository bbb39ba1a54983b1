#include "tests/faults/tapped_disk.h"

#include <sqlite3.h>

#include <algorithm>
#include <filesystem>

#include "base/errors.h"
#include "storage/ssd/directory.h"
#include "storage/ssd/io_backend.h"

namespace kvtier {
namespace {

constexpr size_t kSector = 512;

int ErrnoOf(TappedDisk::Fault fault) { return fault == TappedDisk::Fault::kNoSpace ? ENOSPC : EIO; }

}  // namespace

class TappedDisk::Backend final : public IoBackend {
 public:
  Backend(TappedDisk& disk, std::unique_ptr<IoBackend> real)
      : disk_(disk), real_(std::move(real)) {}

  void Start(IoCall call) override {
    const std::optional<Fault> fault = disk_.NextCall();
    if (fault) call.memory = {{call.memory.front().iov_base, kPageSize.count()}};
    std::optional<size_t> event;
    if (call.op == IoOp::kWrite) {
      std::string bytes;
      for (const iovec& piece : call.memory)
        bytes.append(static_cast<char*>(piece.iov_base), piece.iov_len);
      event =
          disk_.Begin({Event::Kind::kWrite, kDataFileName, call.offset.count(), std::move(bytes)});
    }
    call.done = [this, event, fault, done = std::move(call.done)](int64_t result) mutable {
      if (event) disk_.End(*event);
      done(fault && *fault != Fault::kShort ? -ErrnoOf(*fault) : result);
    };
    real_->Start(std::move(call));
  }

  absl::Status Allocate(int fd, Extent range) override {
    return Tap({Event::Kind::kResize, kDataFileName, range.end().count()},
               [&] { return real_->Allocate(fd, range); });
  }
  absl::Status Truncate(int fd, Bytes size) override {
    return Tap({Event::Kind::kResize, kDataFileName, size.count()},
               [&] { return real_->Truncate(fd, size); });
  }
  absl::Status Punch(int fd, Extent range) override {
    return Tap({Event::Kind::kWrite, kDataFileName, range.offset.count(),
                std::string(range.size.count(), '\0')},
               [&] { return real_->Punch(fd, range); });
  }
  absl::Status Sync(int fd) override {
    return Tap({Event::Kind::kSync, kDataFileName}, [&] { return real_->Sync(fd); });
  }

 private:
  absl::Status Tap(Event event, const std::function<absl::Status()>& call) {
    if (const auto fault = disk_.NextCall()) return SystemError(ErrnoOf(*fault), "injected");
    const size_t number = disk_.Begin(std::move(event));
    absl::Status status = call();
    disk_.End(number);
    return status;
  }

  TappedDisk& disk_;
  std::unique_ptr<IoBackend> real_;
};

// SQLite's own VFS, with four of each file's methods replaced.
struct TappedDisk::Vfs {
  struct Tapped {
    sqlite3_io_methods methods;
    const sqlite3_io_methods* real;
    std::array<char, 32> name;
    bool syncs_directory;  // A new log does so at its first sync, which makes deletions durable.
  };

  static Tapped& Of(sqlite3_file* file) {
    return *reinterpret_cast<Tapped*>(reinterpret_cast<char*>(file) + real->szOsFile);
  }

  static int Tap(Event event, int error, const std::function<int()>& call) {
    if (const auto fault = disk->NextCall()) return *fault == Fault::kIoError ? error : SQLITE_FULL;
    const size_t number = disk->Begin(std::move(event));
    const int result = call();
    disk->End(number);
    return result;
  }

  static int Read(sqlite3_file* file, void* bytes, int size, sqlite3_int64 offset) {
    return disk->NextCall() ? SQLITE_IOERR_READ : Of(file).real->xRead(file, bytes, size, offset);
  }

  // A write that fails has written its first half.
  static int Write(sqlite3_file* file, const void* bytes, int size, sqlite3_int64 offset) {
    Of(file).real->xWrite(file, bytes, size / 2, offset);
    return Tap({Event::Kind::kWrite, Of(file).name.data(), static_cast<uint64_t>(offset),
                std::string(static_cast<const char*>(bytes), size)},
               SQLITE_IOERR_WRITE,
               [&] { return Of(file).real->xWrite(file, bytes, size, offset); });
  }

  static int Truncate(sqlite3_file* file, sqlite3_int64 size) {
    return Tap({Event::Kind::kResize, Of(file).name.data(), static_cast<uint64_t>(size)},
               SQLITE_IOERR_TRUNCATE, [&] { return Of(file).real->xTruncate(file, size); });
  }

  static int Sync(sqlite3_file* file, int flags) {
    if (std::exchange(Of(file).syncs_directory, false)) {
      for (const std::string& name : std::exchange(deleted, {}))
        disk->End(disk->Begin({Event::Kind::kSync, name}));
    }
    return Tap({Event::Kind::kSync, Of(file).name.data()}, SQLITE_IOERR_FSYNC,
               [&] { return Of(file).real->xSync(file, flags); });
  }

  static int Open(sqlite3_vfs* /*self*/, const char* path, sqlite3_file* file, int flags,
                  int* out) {
    const int result = real->xOpen(real, path, file, flags, out);
    if (result != SQLITE_OK || path == nullptr) return result;
    Tapped& tapped = Of(file) = {*file->pMethods, file->pMethods};
    std::filesystem::path(path).filename().string().copy(tapped.name.data(),
                                                         tapped.name.size() - 1);
    tapped.syncs_directory = (flags & SQLITE_OPEN_WAL) != 0;
    tapped.methods.xRead = Read;
    tapped.methods.xWrite = Write;
    tapped.methods.xTruncate = Truncate;
    tapped.methods.xSync = Sync;
    file->pMethods = &tapped.methods;
    return result;
  }

  static int Delete(sqlite3_vfs* /*self*/, const char* path, int sync_directory) {
    disk->End(disk->Begin(
        {Event::Kind::kResize, deleted.emplace_back(std::filesystem::path(path).filename())}));
    return real->xDelete(real, path, sync_directory);
  }

  static inline TappedDisk* disk = nullptr;
  static inline std::vector<std::string> deleted;
  static inline sqlite3_vfs* real = nullptr;
  static inline sqlite3_vfs tapped_vfs;
};

TappedDisk::TappedDisk() {
  Vfs::disk = this;
  Vfs::deleted.clear();
  Vfs::real = sqlite3_vfs_find("unix");
  Vfs::tapped_vfs = *Vfs::real;
  Vfs::tapped_vfs.zName = "tapped";
  Vfs::tapped_vfs.szOsFile += sizeof(Vfs::Tapped);
  Vfs::tapped_vfs.xOpen = Vfs::Open;
  Vfs::tapped_vfs.xDelete = Vfs::Delete;
  sqlite3_vfs_register(&Vfs::tapped_vfs, /*makeDflt=*/1);
}

TappedDisk::~TappedDisk() {
  sqlite3_vfs_unregister(&Vfs::tapped_vfs);
  sqlite3_vfs_register(Vfs::real, /*makeDflt=*/1);
}

void TappedDisk::InstallIn(SsdConfig& config) {
  config.wrap_backend = [this](std::unique_ptr<IoBackend> real) {
    return std::make_unique<Backend>(*this, std::move(real));
  };
}

void TappedDisk::FailCall(size_t number, Fault fault) {
  const Lock lock(mutex_);
  failing_call_ = number;
  fault_ = fault;
}

std::optional<TappedDisk::Fault> TappedDisk::NextCall() {
  const Lock lock(mutex_);
  return calls_++ == failing_call_ ? std::optional(fault_) : std::nullopt;
}

size_t TappedDisk::calls() const {
  const Lock lock(mutex_);
  return calls_;
}

size_t TappedDisk::Begin(Event event) {
  const Lock lock(mutex_);
  event.began = now_++;
  journal_.push_back(std::move(event));
  return journal_.size() - 1;
}

void TappedDisk::End(size_t event) {
  const Lock lock(mutex_);
  journal_[event].ended = now_++;
}

size_t TappedDisk::now() const {
  const Lock lock(mutex_);
  return now_;
}

std::vector<size_t> TappedDisk::SyncPoints() const {
  const Lock lock(mutex_);
  std::vector<size_t> moments;
  for (const Event& event : journal_) {
    if (event.kind == Event::Kind::kSync)
      moments.insert(moments.end(), {event.ended, event.ended + 1});
  }
  return moments;
}

std::map<std::string, std::string> TappedDisk::AfterPowerLoss(size_t moment,
                                                              std::mt19937& random) const {
  const Lock lock(mutex_);
  std::map<std::string, size_t> synced_before;
  for (const Event& event : journal_) {
    if (event.kind == Event::Kind::kSync && event.ended < moment)
      synced_before[event.file] = event.began;
  }
  std::map<std::string, std::string> files;
  const auto apply = [&](const Event& event, bool torn) {
    std::string& file = files[event.file];
    file.resize(event.kind == Event::Kind::kResize
                    ? event.offset
                    : std::max(file.size(), event.offset + event.bytes.size()));
    for (size_t at = 0; at < event.bytes.size();) {
      const size_t size =
          std::min(kSector - (event.offset + at) % kSector, event.bytes.size() - at);
      if (!torn || random() % 2 == 0) file.replace(event.offset + at, size, event.bytes, at, size);
      at += size;
    }
  };
  std::vector<const Event*> unsynced;
  for (const Event& event : journal_) {
    if (event.kind == Event::Kind::kSync || event.began >= moment) continue;
    event.ended < synced_before[event.file] ? apply(event, false) : unsynced.push_back(&event);
  }
  std::shuffle(unsynced.begin(), unsynced.end(), random);
  for (const Event* event : unsynced) {
    if (const unsigned fate = random() % 4; fate > 0) apply(*event, fate == 1);
  }
  return files;
}

}  // namespace kvtier
