#pragma once

#include <memory>

#include "absl/status/statusor.h"

namespace kvtier::daemon {

class Driver;
struct DaemonFacts;

// Serves Cache on cache.sock and Admin on admin.sock, each with health checking and reflection.
// The destructor cancels the running calls and waits for their handlers.
class GrpcServers {
 public:
  // `facts` must outlive the servers.
  static absl::StatusOr<std::unique_ptr<GrpcServers>> Start(Driver& driver,
                                                            const DaemonFacts& facts);
  virtual ~GrpcServers() = default;

  // Makes health checks answer NOT_SERVING.
  virtual void ReportStopping() = 0;
};

}  // namespace kvtier::daemon
