#include "bench/speed/crowded_daemon.h"

#include <fstream>

#include "base/errors.h"
#include "bench/harness/trace.h"

namespace kvtier::bench {

absl::StatusOr<Duration> CrowdedDaemon::Restart() {
  client_.reset();
  daemon_.reset();
  std::vector<std::string> flags = flags_;
  flags.insert(flags.end(), {"--ssd-dir", dir_ / "ssd"});
  const Time start = Clock::now();
  KVTIER_ASSIGN_OR_RETURN(daemon_, DaemonProcess::Start(runtime_dir(), flags));
  const Duration time = Clock::now() - start;
  client_.emplace(ClientOptions{.runtime_dir = runtime_dir()});
  KVTIER_ASSIGN_OR_RETURN(space_, client_->Open({.model = "scale", .shape = {Tokens(16)}}));
  KVTIER_ASSIGN_OR_RETURN(memory_, SharedMemory::Create(kLargestSegment));
  KVTIER_ASSIGN_OR_RETURN(region_, client_->Register({memory_.buffer()}));
  return time;
}

KeyChain CrowdedDaemon::Chain(uint64_t number, size_t length) {
  return KeysOf({.ids = std::vector(length, number)});
}

absl::Status CrowdedDaemon::Publish(KeySpan keys, Bytes segment, uint32_t first) {
  KVTIER_RETURN_IF_ERROR(CheckInterrupt());
  std::vector<Placement> placements;
  for (uint32_t position = first; position < keys.size(); ++position)
    placements.push_back({position, 0, region_, {.ranges = {{.size = segment}}}});
  return client_->Publish(space_, keys, std::move(placements)).Wait().status;
}

absl::StatusOr<uint64_t> CrowdedDaemon::ProcNumber(std::string_view file,
                                                   std::string_view field) const {
  std::ifstream in(fmt::format("/proc/{}/{}", daemon_->process.pid(), file));
  uint64_t number = 0;
  for (std::string word; in >> word;) {
    if (word == field && in >> number) return number;
  }
  return Error(Code::kNotFound, "this kernel has no {} in /proc/PID/{}", field, file);
}

}  // namespace kvtier::bench
