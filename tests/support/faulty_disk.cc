#include "tests/support/faulty_disk.h"

#include "base/errors.h"

namespace kvtier {

class FaultyDisk::Backend final : public IoBackend {
 public:
  Backend(FaultyDisk& disk, std::unique_ptr<IoBackend> real)
      : disk_(disk), real_(std::move(real)) {}

  void Start(IoCall call) override {
    const bool reading = call.op == IoOp::kRead;
    ++(reading ? disk_.reads : disk_.writes);
    if (disk_.short_transfers) call.memory = {{call.memory.front().iov_base, kPageSize.count()}};
    int error = reading ? disk_.read_error : disk_.write_error;
    if (disk_.refuses_unless_blocking && !call.must_block) error = EAGAIN;
    if (error != 0) {
      call.memory.clear();
      call.done = [error, done = std::move(call.done)](int64_t) mutable { done(-error); };
    }
    const Lock lock(disk_.mutex_);
    if (!reading) {
      Extent& written = disk_.unsynced_.emplace_back(Extent{call.offset});
      for (const iovec& piece : call.memory) written.size += Bytes(piece.iov_len);
    }
    if (disk_.stalled_) {
      disk_.held_.emplace_back(real_.get(), std::move(call));
    } else {
      real_->Start(std::move(call));
    }
  }

  absl::Status Sync(int fd) override {
    ++disk_.syncs;
    const ExtentList unsynced = [&] {
      const Lock lock(disk_.mutex_);
      return std::exchange(disk_.unsynced_, {});
    }();
    if (disk_.syncs_to_fail == 0) return real_->Sync(fd);
    for (const Extent& extent : unsynced) real_->Punch(fd, extent).IgnoreError();
    --disk_.syncs_to_fail;
    return SystemError(EIO, "cannot sync the data file");
  }

  bool CanPunch(int fd) override { return disk_.can_punch && real_->CanPunch(fd); }
  absl::Status Punch(int fd, Extent range) override {
    return disk_.can_punch ? real_->Punch(fd, range) : SystemError(EOPNOTSUPP, "cannot punch");
  }
  std::optional<Bytes> DirectAlignment(int fd) override {
    return disk_.direct_alignment ? disk_.direct_alignment : real_->DirectAlignment(fd);
  }

 private:
  FaultyDisk& disk_;
  std::unique_ptr<IoBackend> real_;
};

void FaultyDisk::InstallIn(SsdConfig& config) {
  config.wrap_backend = [this](std::unique_ptr<IoBackend> real) {
    return std::make_unique<Backend>(*this, std::move(real));
  };
}

void FaultyDisk::Stall() {
  const Lock lock(mutex_);
  stalled_ = true;
}

void FaultyDisk::Resume() {
  const Lock lock(mutex_);
  stalled_ = false;
  for (auto& [backend, call] : held_) backend->Start(std::move(call));
  held_.clear();
}

}  // namespace kvtier
