#include "bench/harness/daemon_process.h"

#include <thread>

#include "base/errors.h"

namespace kvtier::bench {

absl::StatusOr<DaemonProcess> DaemonProcess::Start(const std::string& runtime_dir,
                                                   const std::vector<std::string>& flags,
                                                   const std::string& binary,
                                                   const std::vector<std::string>& launcher) {
  std::vector<std::string> arguments = launcher;
  arguments.insert(arguments.end(), {binary, "--runtime-dir", runtime_dir, "--metrics", "off"});
  arguments.insert(arguments.end(), flags.begin(), flags.end());
  KVTIER_ASSIGN_OR_RETURN(Process process, Process::Start(arguments));
  for (const Time deadline = Clock::now() + std::chrono::minutes(1);
       !process.Poll() && Clock::now() < deadline;) {
    KVTIER_RETURN_IF_ERROR(CheckInterrupt());
    if (absl::StatusOr<Admin> admin = Admin::Connect(runtime_dir);
        admin.ok() && admin->Status().ok()) {
      return DaemonProcess{std::move(process), *std::move(admin)};
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return Error(Code::kUnavailable, "kvtierd did not start: {}", process.err());
}

absl::StatusOr<v1::StatusReply> DaemonProcess::AwaitIdle() const {
  // Where the kernel cannot allocate ahead, the count stops short.
  constexpr std::chrono::seconds kLongestPause{5};
  uint64_t touched = 0;
  for (Time progressed = Clock::now();;
       std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
    KVTIER_RETURN_IF_ERROR(CheckInterrupt());
    KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply status, admin.Status());
    if (status.arena_touched_bytes() > touched) progressed = Clock::now();
    touched = status.arena_touched_bytes();
    if (touched >= TierIn(status, Tier::kRam).capacity_bytes() ||
        Clock::now() > progressed + kLongestPause)
      return status;
  }
}

Bytes SegmentBytesWritten(const v1::StatusReply& status) {
  return Bytes(TierIn(status, Tier::kSsd).written_bytes() - status.ssd().index_written_bytes());
}

std::string SizeFlag(Bytes size) { return fmt::format("{}B", size.count()); }

}  // namespace kvtier::bench
