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

std::string SizeFlag(Bytes size) { return fmt::format("{}B", size.count()); }

}  // namespace kvtier::bench
