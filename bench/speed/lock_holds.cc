#include "bench/speed/lock_holds.h"

#include <random>
#include <thread>

#include "base/errors.h"
#include "base/limits.h"
#include "storage/extent.h"

namespace kvtier::bench {
namespace {

constexpr const char* kRow = "{:<36}{:>10}{:>10}{:>14}\n";
constexpr size_t kRequests = 4000;

absl::Status AwaitNoLeases(const Admin& admin) {
  while (true) {
    KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply status, admin.Status());
    if (status.leases() == 0) return absl::OkStatus();
    KVTIER_RETURN_IF_ERROR(CheckInterrupt());
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

}  // namespace

absl::StatusOr<std::string> MeasureLockHolds(OwnDaemon& daemon, uint64_t chains, size_t length,
                                             Bytes ssd) {
  const Admin& admin = daemon.running->admin;
  std::string table = fmt::format(kRow, "while", "holds", "mean us", "over 200 us");
  const auto measure = [&](std::string_view name,
                           absl::FunctionRef<absl::Status()> work) -> absl::Status {
    KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply before, admin.Status());
    KVTIER_RETURN_IF_ERROR(work());
    KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply after, admin.Status());
    const auto holds = static_cast<double>(after.lock().holds() - before.lock().holds());
    const auto long_holds =
        static_cast<double>(after.lock().long_holds() - before.lock().long_holds());
    const double held = after.lock().held_seconds() - before.lock().held_seconds();
    table += fmt::format(kRow, name, holds, fmt::format("{:.1f}", held / holds * 1e6),
                         fmt::format("{:.3f}%", long_holds / holds * 100));
    return absl::OkStatus();
  };
  std::mt19937_64 random(2);
  const auto stored_chain = [&] { return NumberedChain(random() % chains, length); };

  KVTIER_RETURN_IF_ERROR(measure("acquiring", [&] {
    absl::Status status;
    for (size_t i = 0; i < kRequests; ++i)
      status.Update(daemon.worker->Acquire(stored_chain()).status());
    return status;
  }));
  KVTIER_RETURN_IF_ERROR(
      measure("saving last uses for a flush", [&] { return admin.Flush().status(); }));
  KVTIER_RETURN_IF_ERROR(measure("publishing into a full cache", [&] {
    absl::Status status;
    for (size_t i = 0; i < std::min(kRequests, chains) / 4; ++i)
      status.Update(daemon.Fill(NumberedChain(~i, length), kPageSize));
    return status;
  }));

  std::optional<Worker> dying(std::in_place, ClientOptions{.runtime_dir = daemon.dir / "run"});
  KVTIER_RETURN_IF_ERROR(dying->Open("bench", daemon.per_segment));
  std::vector<Lease> leases;
  while (leases.size() < std::min(kMaxLeasesPerWorker, chains) - 1)
    leases.push_back(dying->Acquire(stored_chain()));
  KVTIER_RETURN_IF_ERROR(admin.Flush().status());
  KVTIER_RETURN_IF_ERROR(measure("ending a dead worker's leases", [&] {
    dying.reset();
    return AwaitNoLeases(admin);
  }));

  KVTIER_RETURN_IF_ERROR(measure("shrinking the SSD tier to half", [&] {
    v1::SetLimitsRequest request;
    request.set_ssd_bytes((ssd / 2).count());
    return admin.SetLimits(request).status();
  }));
  KVTIER_RETURN_IF_ERROR(measure("clearing", [&] { return admin.Clear("").status(); }));
  return table;
}

}  // namespace kvtier::bench
