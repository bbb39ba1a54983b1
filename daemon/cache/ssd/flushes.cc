#include "daemon/cache/ssd/flushes.h"

#include <algorithm>

#include "base/errors.h"

namespace kvtier::daemon {

void Flushes::Start(TransferId id, WriteTicket last) {
  const auto attached = [](const Store& store) { return store.health.attached(); };
  for (Store& store : stores_) {
    // While a store is being forgotten or recovered, nobody knows what a restart would find there.
    if (!attached(store) &&
        (store.space.used() > Bytes(0) || std::ranges::none_of(stores_, attached)))
      return Finish(id, store.health.reason());
    store.writes.RetryNow();
  }
  flushes_.push_back({id, last});
}

void Flushes::Pump() {
  std::erase_if(flushes_, [this](Flush& flush) {
    const absl::StatusOr<bool> durable = IsDurable(flush);
    if (durable.value_or(true)) Finish(flush.id, durable.status());
    return durable.value_or(true);
  });
}

absl::StatusOr<bool> Flushes::IsDurable(Flush& flush) {
  bool done = true;
  if (flush.changes.empty()) {
    for (const Store& store : stores_) {
      KVTIER_ASSIGN_OR_RETURN(const bool written, store.writes.HasWritten(flush.last));
      done = done && written;
    }
    if (!done) return false;
    for (Store& store : stores_) {
      flush.changes.emplace_back(store.space.changes(), store.space.last_addition());
      store.space.HurryCommit();
    }
  }
  for (const Store& store : stores_) {
    const auto [change, addition] = flush.changes[store.id];
    if (store.health.serves()) {
      done = done && store.space.committed() >= change;
    } else if (store.space.committed() < addition) {
      return store.health.reason();
    }
  }
  return done;
}

void Flushes::FailAll(const absl::Status& cause) {
  for (const Flush& flush : std::exchange(flushes_, {})) Finish(flush.id, cause);
}

void Flushes::Finish(TransferId id, const absl::Status& cause) {
  context_.Notify(
      id, FlushFinished{cause.ok() ? cause
                                   : Error(Code::kUnavailable, "the SSD does not take writes: {}",
                                           Message(cause))});
}

}  // namespace kvtier::daemon
