#pragma once

#include <string>

#include "absl/status/status.h"
#include "base/enum_array.h"

namespace kvtier::daemon {

// docs/operating/remote.md explains each.
enum class RemoteEvent : uint8_t {
  kLookup,
  kLookupBypassed,
  kFetchDeclined,
  kFetchLate,
  kObjectDamaged,
  kUploadDeclined,
  kUploadDropped
};
inline constexpr size_t kRemoteEventCount = 7;

inline std::string_view Name(RemoteEvent event) {
  return NameFrom(event, {"lookup", "lookup_bypassed", "fetch_declined", "fetch_late",
                          "object_damaged", "upload_declined", "upload_dropped"});
}

// The Meter has the transfers.
struct RemoteStatus {
  std::string address;
  absl::Status bypassed;  // Why the store is not in use, if it is not.
  absl::Status uploads;   // How the latest one ended.
  Duration latency{};
  std::optional<double> bytes_per_second;  // Of the recent fetches.
  EnumArray<RemoteEvent, kRemoteEventCount, uint64_t> events;
  size_t running_fetches = 0;
  size_t pending_uploads = 0;  // Prompts that wait, and objects that are being sent.
};

}  // namespace kvtier::daemon
