#include "daemon/remote/link.h"

#include <algorithm>

#include "base/errors.h"
#include "daemon/log.h"
#include "policy/routing.h"

namespace kvtier::daemon {

RemoteLink::Reading::Reading(RemoteLink& link) : link_(link) {
  if (link_.readings_ == 0) Hear();
  ++link_.readings_;
}

RemoteLink::Reading::~Reading() {
  --link_.readings_;
  const Lock lock(link_.mutex_);
  if (work_.segments > 0) link_.speed_.End(work_, Clock::now());
}

void RemoteLink::Reading::BeginSegment(Bytes size) {
  work_ = {1, size};
  const Lock lock(link_.mutex_);
  link_.speed_.Begin(work_, Clock::now());
}

absl::Status RemoteLink::Check() const {
  const Lock lock(mutex_);
  return CheckLocked();
}

absl::Status RemoteLink::CheckLocked() const {
  KVTIER_RETURN_IF_ERROR(status_.bypassed);
  if (Clock::now() < exchanged_ + kGenerationsStayFresh) return absl::OkStatus();
  return absl::UnavailableError("it is slow to say which models were invalidated");
}

void RemoteLink::Break(const absl::Status& why) {
  constexpr std::chrono::seconds kWarningInterval{30};
  if (absl::IsCancelled(why)) return;  // The daemon is stopping.
  const Lock lock(mutex_);
  broke_ = Clock::now();
  status_.bypassed = why;
  if (warned_ || broke_ < next_warning_) return;
  warned_ = true;
  next_warning_ = broke_ + kWarningInterval;
  Log(Level::kWarning, "the shared store {} is bypassed: {}", status_.address, Message(why));
}

void RemoteLink::NoteExchange(Time began, Duration reading) {
  constexpr std::chrono::seconds kLatencyStaysFresh{5};
  const Lock lock(mutex_);
  exchanged_ = began;
  if (began - latency_noted_ > kLatencyStaysFresh) AddLatency(reading);
  if (began < broke_) return;
  status_.bypassed = absl::OkStatus();
  if (std::exchange(warned_, false))
    Log(Level::kInfo, "the shared store {} is in use again", status_.address);
}

void RemoteLink::NoteLatency(Duration latency) {
  const Lock lock(mutex_);
  latency_noted_ = Clock::now();
  AddLatency(latency);
}

void RemoteLink::AddLatency(Duration latency) {
  if (status_.latency == Duration()) latencies_.fill(latency);
  std::shift_right(latencies_.begin(), latencies_.end(), 1);
  latencies_.front() = latency;
  status_.latency = std::ranges::min(latencies_);
}

Duration RemoteLink::latency() const {
  const Lock lock(mutex_);
  return status_.latency;
}

bool RemoteLink::IsWorthFetching(Work work, size_t connections, double prefill_seconds) const {
  const uint64_t round_trips = (work.segments + connections - 1) / connections;
  const Lock lock(mutex_);
  const Time now = Clock::now();
  const double transfer = speed_.WantsSample(now)
                              ? static_cast<double>(work.bytes.count()) / kAssumedBytesPerSecond
                              : speed_.SecondsFor(work) + speed_.QueueSeconds(now);
  const double waiting = Seconds(status_.latency) * static_cast<double>(round_trips);
  return kRestoreMargin * (transfer + waiting) < prefill_seconds;
}

void RemoteLink::Count(RemoteEvent event) {
  const Lock lock(mutex_);
  ++status_.events[event];
}

void RemoteLink::NoteUpload(const absl::Status& status) {
  const Lock lock(mutex_);
  status_.uploads = status;
}

RemoteStatus RemoteLink::Status() const {
  const Lock lock(mutex_);
  RemoteStatus status = status_;
  status.bypassed = CheckLocked();
  if (const double seconds = speed_.SecondsFor({0, GiB(1)}); !speed_.is_guess() && seconds > 0)
    status.bytes_per_second = static_cast<double>(GiB(1).count()) / seconds;
  return status;
}

}  // namespace kvtier::daemon
