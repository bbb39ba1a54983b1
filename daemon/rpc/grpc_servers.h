#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kvtier/units.h"

namespace kvtier::daemon {

class Driver;
class Listener;
class Reloader;
class Upkeep;
struct DaemonFacts;

// Serves Cache on cache.sock and Admin on admin.sock, each with health checking and reflection.
// The health checks follow Driver::Health.
// The destructor cancels the running calls and waits for their handlers.
class GrpcServers {
 public:
  // The arguments must outlive the servers.
  static absl::StatusOr<std::unique_ptr<GrpcServers>> Start(Listener& cache, Listener& admin,
                                                            Driver& driver, Upkeep& upkeep,
                                                            Reloader& reloader,
                                                            const DaemonFacts& facts);
  // Checks that the daemon answers: connects to the cache.sock at `path` and makes a call that
  // takes the core's lock. The call does not show in the metrics.
  static absl::Status Ping(const std::string& path, Time deadline);
  virtual ~GrpcServers() = default;

  // Makes health checks answer NOT_SERVING.
  virtual void ReportStopping() = 0;
};

}  // namespace kvtier::daemon
