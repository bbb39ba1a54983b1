#include "tests/support/faulty_disk.h"

namespace kvtier {

class FaultyDisk::Backend final : public IoBackend {
 public:
  Backend(FaultyDisk& disk, std::unique_ptr<IoBackend> real)
      : disk_(disk), real_(std::move(real)) {}

  void Start(IoCall call) override {
    const bool reading = call.op == IoOp::kRead;
    ++(reading ? disk_.reads : disk_.writes);
    if (disk_.short_transfers) call.memory = {{call.memory.front().iov_base, kPageSize.count()}};
    if (const int error = reading ? disk_.read_error : disk_.write_error; error != 0) {
      call.memory.clear();
      call.done = [error, done = std::move(call.done)](int64_t) mutable { done(-error); };
    }
    const Lock lock(disk_.mutex_);
    if (disk_.stalled_) {
      disk_.held_.emplace_back(real_.get(), std::move(call));
    } else {
      real_->Start(std::move(call));
    }
  }

  absl::Status Sync(int fd) override {
    ++disk_.syncs;
    return real_->Sync(fd);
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
