#pragma once

#include <grpc/grpc.h>
#include <grpcpp/support/status.h>

#include <string>

#include "absl/status/status.h"

namespace kvtier {

// Shutting the library down, which its last object would do, can wait 10 seconds for its poller.
inline void KeepGrpcRunning() { [[maybe_unused]] static const bool kStarted = (grpc_init(), true); }

// gRPC and Abseil number their status codes alike.
inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

inline absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace kvtier
