// The handlers of the Admin service.
#pragma once

#include <string>

#include "daemon/rpc/calls.h"
#include "kvtier/v1/admin.pb.h"

namespace kvtier::daemon {

// What status shows besides the driver's state.
struct DaemonFacts {
  Config config;
  Time started;
  std::string metrics_address;
};

absl::Status ServeStatus(Driver& driver, const DaemonFacts& facts, v1::StatusReply& reply);
absl::Status ServeCheck(Driver& driver, v1::CheckReply& reply);
absl::Status ServeFlush(const Call& call, v1::FlushReply& reply);

}  // namespace kvtier::daemon
