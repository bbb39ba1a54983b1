#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "kvtier/units.h"

namespace kvtier::daemon {

// The value of --remote. It holds no secret.
struct RemoteAddress {
  enum class Kind : uint8_t { kS3, kValkey };

  // An error never repeats the whole of `text`, which may have a password in it.
  static absl::StatusOr<RemoteAddress> Parse(const std::string& text);

  Kind kind = Kind::kS3;
  std::string text;    // For the log and the status.
  std::string place;   // The bucket, or Valkey's HOST:PORT.
  std::string prefix;  // Empty, or ends with a slash.
  // The rest is for Valkey.
  bool tls = false;
  uint64_t database = 0;
  std::string user;
  std::string ca_file;
  std::string certificate_file;
  std::string key_file;
  std::chrono::seconds expiry = std::chrono::hours(24);
};

struct RemoteConfig {
  std::optional<RemoteAddress> address;  // Without one, nothing is shared.
  Duration wait{};                       // The longest that a lookup waits for a fetch.
  size_t connections = 0;                // How many objects are fetched at once.
  Bytes upload_rate;                     // In a second. Zero turns uploads off.
  bool guards_ssd = true;                // See Remote::MayOpenSsd.
};

}  // namespace kvtier::daemon
