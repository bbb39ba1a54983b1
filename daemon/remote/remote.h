#pragma once

#include <memory>
#include <stop_token>

#include "daemon/remote/config.h"
#include "daemon/remote/status.h"
#include "daemon/transfer/driver.h"

namespace kvtier::daemon {

class ObjectStore;

// The store that nodes share. It is a worker of the local cache, not a tier: it uploads what
// workers publish, and publishes what it fetches when they miss.
//
// Thread-safe.
class Remote {
 public:
  // Checks the credentials' form and the files that the address names. It does not connect.
  static absl::StatusOr<std::unique_ptr<Remote>> Open(const RemoteConfig& config);
  ~Remote();

  // Call it once, before anything else. It tries to learn of the other nodes' invalidations.
  absl::Status Start(Driver& driver);
  // Another node may have invalidated what this one's SSD holds, while this one was down. So the
  // SSD stays closed until the store has said whether one has, unless the operator takes that risk.
  absl::Status MayOpenSsd() const;

  // Fetches what the Acquire would miss. Returns within --remote-wait-ms, and well before the
  // caller's `deadline`. A call that the cache will refuse returns at once.
  void BeforeAcquire(const Worker& worker, const AcquireCall& call, Time deadline);
  void AfterPublish(const Worker& worker, const ChainRef& chain);

  // Call these around an invalidate or a clear. The first makes the raise count from the highest
  // generation of any node. The second succeeds once every node has adopted the raise, or has
  // stopped using the store. For a tenant's clear, it then deletes the tenant's objects.
  void BeforeRaise();
  absl::Status AfterRaise(const Scope& scope, absl::FunctionRef<bool()> give_up);

  // Gives the pending uploads until the deadline, and then ends all use of the store.
  void Drain(Time deadline);
  RemoteStatus Status() const;

 private:
  struct Parts;

  explicit Remote(RemoteConfig config);

  const RemoteConfig config_;
  std::stop_source stop_;
  std::unique_ptr<ObjectStore> store_;
  std::unique_ptr<Parts> parts_;
};

}  // namespace kvtier::daemon
