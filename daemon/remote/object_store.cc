#include "daemon/remote/object_store.h"

#include <cstdlib>

#include "base/errors.h"
#include "base/limits.h"

namespace kvtier::daemon {

absl::Status ObjectSink::Append(std::string_view bytes) {
  while (!bytes.empty()) {
    const std::span<char> room = Room();
    const size_t count = bytes.copy(room.data(), room.size());
    bytes.remove_prefix(count);
    KVTIER_RETURN_IF_ERROR(Filled(count));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<ObjectStore>> ObjectStore::Open(const RemoteAddress& address,
                                                               const Limits& limits) {
  return address.kind == RemoteAddress::Kind::kS3 ? OpenS3(address, limits)
                                                  : OpenValkey(address, limits);
}

std::string FirstInEnvironment(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    std::string text = value == nullptr ? "" : value;
    // A secret that was made with echo ends with a line break.
    while (text.ends_with('\n') || text.ends_with('\r')) text.pop_back();
    if (!text.empty()) return text;
  }
  return "";
}

CallTimer::CallTimer(const ObjectStore::Limits& limits, bool is_write)
    : silence_(limits.silence * (is_write ? 5 : 1)), stop_(limits.stop) {}

absl::Status CallTimer::Check() const {
  const Time now = Clock::now();
  if (stop_.stop_requested()) return absl::CancelledError("the daemon is stopping");
  if (now - last_progress_ > silence_)
    return Error(Code::kDeadlineExceeded, "it has not answered for {:g} s", Seconds(silence_));
  if (now - start_ > kMaxHoldTime)
    return Error(Code::kDeadlineExceeded, "one transfer took over {} s", kMaxHoldTime.count());
  return absl::OkStatus();
}

}  // namespace kvtier::daemon
