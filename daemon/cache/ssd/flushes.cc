#include "daemon/cache/ssd/flushes.h"

#include <algorithm>

#include "base/errors.h"

namespace kvtier::daemon {

void Flushes::Start(TransferId id, WriteTicket last) {
  const auto attached = [](const Store& store) { return store.health.attached(); };
  Flush& flush = flushes_.emplace_back(Flush{id, last});
  for (Store& store : stores_) {
    // While a store is being forgotten or recovered, nobody knows what a restart would find there.
    if (!attached(store) &&
        (store.space.used() > Bytes(0) || std::ranges::none_of(stores_, attached)))
      flush.GiveUp(store.id, store.health.reason());
    store.writes.RetryNow();
  }
}

void Flushes::Pump() {
  std::erase_if(flushes_, [this](Flush& flush) {
    if (!IsOver(flush)) return false;
    const absl::Status& cause = flush.failure;
    context_.Notify(flush.id, FlushFinished{cause.ok() ? cause
                                                       : Error(Code::kUnavailable,
                                                               "the SSD does not take writes: {}",
                                                               Message(cause))});
    return true;
  });
}

bool Flushes::IsOver(Flush& flush) {
  bool done = true;
  if (flush.changes.empty()) {
    for (const Store& store : stores_) {
      const absl::StatusOr<bool> written = store.writes.HasWritten(flush.last);
      if (!written.ok()) flush.GiveUp(store.id, written.status());
      done = done && (flush.given_up[store.id] || *written);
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
      done = done && (flush.given_up[store.id] || store.space.committed() >= change);
    } else if (store.space.committed() < addition) {
      flush.GiveUp(store.id, store.health.reason());
    }
  }
  return done;
}

void Flushes::GiveUp(StoreId store, const absl::Status& cause) {
  for (Flush& flush : flushes_) flush.GiveUp(store, cause);
}

}  // namespace kvtier::daemon
