#include "bench/gate/arm_daemon.h"

#include <civetweb.h>
#include <fcntl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "base/errors.h"
#include "bench/harness/daemon_process.h"

namespace kvtier::bench::gate {
namespace {

using namespace std::chrono_literals;

constexpr size_t kPageBytes = 4096;
constexpr const char* kLoopback = "127.0.0.1";

// Status lacks this one figure.
absl::StatusOr<Duration> ScrapeSsdBusyTime(const std::string& address) {
  constexpr std::string_view kSample = "\nkvtier_ssd_busy_seconds_total ";
  std::array<char, 4096> buffer{};
  const int port = std::atoi(address.substr(address.rfind(':') + 1).c_str());
  const std::unique_ptr<mg_connection, void (*)(mg_connection*)> connection(
      mg_download(kLoopback, port, 0, buffer.data(), buffer.size(),
                  "GET /metrics HTTP/1.0\r\n\r\n"),
      mg_close_connection);
  if (!connection) return Error(Code::kUnavailable, "cannot read its metrics: {}", buffer.data());
  std::string page;
  for (int count = 0; (count = mg_read(connection.get(), buffer.data(), buffer.size())) > 0;)
    page.append(buffer.data(), count);
  const size_t found = page.find(kSample);
  if (found == std::string::npos)
    return Error(Code::kNotFound, "its metrics lack the SSD's busy time");
  return FromSeconds(std::strtod(page.c_str() + found + kSample.size(), nullptr));
}

}  // namespace

ArmDaemon::ArmDaemon(DaemonSpec spec, TempDir dir) : spec_(std::move(spec)), dir_(std::move(dir)) {}
ArmDaemon::~ArmDaemon() = default;

absl::Status ArmDaemon::Start() {
  std::vector<std::string> flags = spec_.flags;
  flags.insert(flags.end(),
               {"--metrics", fmt::format("{}:0", kLoopback), "--ram", SizeFlag(spec_.ram)});
  if (spec_.ssd > Bytes(0))
    flags.insert(flags.end(), {"--ssd-dir", dir_ / "ssd", "--ssd", SizeFlag(spec_.ssd)});
  absl::StatusOr<DaemonProcess> started = DaemonProcess::Start(runtime_dir(), flags, spec_.binary);
  KVTIER_RETURN_IF_ERROR(CheckInterrupt());
  if (!started.ok()) return failure_ = started.status();
  running_ = std::make_unique<DaemonProcess>(*std::move(started));
  ready_ = Clock::now();
  cpu_when_ready_ = {};
  return absl::OkStatus();
}

absl::Status ArmDaemon::AwaitIdle() {
  KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply status, running_->AwaitIdle());
  ready_ = Clock::now();
  cpu_when_ready_ = FromSeconds(status.cpu_seconds());
  return absl::OkStatus();
}

absl::Status ArmDaemon::Flush() const {
  return spec_.ssd > Bytes(0) ? running_->admin.Flush().status() : absl::OkStatus();
}

absl::Status ArmDaemon::Stop(Counters& counters) {
  KVTIER_RETURN_IF_ERROR(Flush());
  KVTIER_RETURN_IF_ERROR(Collect(counters));
  running_->process.Signal(SIGTERM);
  for (const Time deadline = Clock::now() + 1min; !running_->process.Poll();
       std::this_thread::sleep_for(2ms)) {
    KVTIER_RETURN_IF_ERROR(CheckInterrupt());
    if (Clock::now() > deadline)
      return failure_ = absl::DeadlineExceededError("the daemon does not stop on SIGTERM");
  }
  if (running_->process.Poll() != 0) return Failure();
  running_.reset();
  return absl::OkStatus();
}

absl::Status ArmDaemon::Crash(Counters& counters) {
  if (spec_.ssd > Bytes(0)) KVTIER_RETURN_IF_ERROR(running_->admin.Settle());
  KVTIER_RETURN_IF_ERROR(Collect(counters));
  running_.reset();
  return absl::OkStatus();
}

absl::Status ArmDaemon::Collect(Counters& counters) const {
  KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply status, running_->admin.Status());
  counters.wall_us += Microseconds(Clock::now() - ready_);
  counters.cpu_us += Microseconds(FromSeconds(status.cpu_seconds()) - cpu_when_ready_);
  counters.requests += status.requests();
  counters.restored_tokens += status.restored_tokens();
  for (const Tier tier : kTiers)
    counters.hit_tokens[Index(tier)] += TierIn(status, tier).hit_tokens();
  counters.ram_written_bytes += TierIn(status, Tier::kRam).written_bytes();
  const v1::TierStatus& ssd = TierIn(status, Tier::kSsd);
  counters.ssd_read_bytes += ssd.read_bytes();
  counters.ssd_written_bytes += ssd.written_bytes();
  counters.ssd_used_bytes = ssd.used_bytes();
  counters.damaged_segments += status.ssd().damaged_segments();
  for (const v1::PhaseStatus& phase : status.phases())
    counters.phase_us[phase.name()] += Microseconds(FromSeconds(phase.seconds()));
  if (!status.has_ssd()) return absl::OkStatus();
  KVTIER_ASSIGN_OR_RETURN(const Duration busy, ScrapeSsdBusyTime(status.metrics_address()));
  counters.ssd_busy_us += Microseconds(busy);
  return absl::OkStatus();
}

void ArmDaemon::HangAndDie(const std::function<void()>& meanwhile) {
  const Process& process = running_->process;
  process.Signal(SIGSTOP);
  siginfo_t info{};
  waitid(P_PID, process.pid(), &info, WSTOPPED | WEXITED | WNOWAIT);
  std::thread killer([&] {
    std::this_thread::sleep_for(200ms);
    process.Signal(SIGKILL);
  });
  meanwhile();
  killer.join();
  running_.reset();
}

absl::Status ArmDaemon::DamageSsd() const {
  const UniqueFd file(open((dir_ / "ssd/kvtier.data").c_str(), O_RDWR | O_CLOEXEC));
  if (!file.valid()) return SystemError(errno, "cannot open the SSD's data");
  std::vector<std::pair<off_t, char>> written;  // The first byte of each page that has any.
  std::array<char, kPageBytes> page;
  constexpr std::array<char, kPageBytes> kUnwritten{};
  for (off_t at = 0; pread(file.get(), page.data(), kPageBytes, at) == kPageBytes;
       at += kPageBytes) {
    if (page != kUnwritten) written.emplace_back(at, page.front());
  }
  for (const auto& [at, byte] : std::span(written).subspan(written.size() / 2)) {
    const char flipped = static_cast<char>(byte ^ 1);
    if (pwrite(file.get(), &flipped, 1, at) != 1)
      return SystemError(errno, "cannot damage the SSD's data");
  }
  if (fdatasync(file.get()) != 0) return SystemError(errno, "cannot sync the SSD's data");
  return absl::OkStatus();
}

absl::Status ArmDaemon::Failure() {
  if (const std::optional<int> code = running_ ? running_->process.Poll() : std::nullopt) {
    failure_ = Error(Code::kAborted, "the daemon ended with code {}: {}", *code,
                     running_->process.LastErrorLine());
  }
  return failure_;
}

}  // namespace kvtier::bench::gate
