// The AWS_* variables. Nothing has a default that would reach a host: there is no default endpoint,
// and no credentials come from an instance's or a container's metadata service.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace kvtier::daemon {

struct AwsCredentials {
  // From AWS_ACCESS_KEY_ID and its companions, or else from AWS_SHARED_CREDENTIALS_FILE. Call it
  // again to see a file that was replaced.
  static absl::StatusOr<AwsCredentials> Read();

  std::string key_id;
  std::string secret;
  std::string session_token;
};

struct AwsServer {
  static absl::StatusOr<AwsServer> Read();

  std::string endpoint;  // Without a slash at its end.
  std::string region;
  std::string ca_file;
};

}  // namespace kvtier::daemon
