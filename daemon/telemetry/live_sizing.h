#pragma once

#include "base/mutex.h"
#include "daemon/cache/sizing_facts.h"
#include "daemon/cache/types.h"

namespace kvtier::daemon {

// Feeds a SizeEstimator with the workers' calls. It has a lock of its own, so call it after the
// core's has been released, with the `facts` that the core gave during the call.
//
// Thread-safe.
class LiveSizing {
 public:
  explicit LiveSizing(PolicyKind policy) : estimator_(policy, /*forgets=*/true) {}

  void Requested(const SizingFacts& facts, const AcquireCall& call, const Acquired& acquired);
  // The core has accepted `call`.
  void Published(const SizingFacts& facts, const PublishCall& call);
  Sizing Estimate(TierSizes sizes);

 private:
  Mutex mutex_;
  SizeEstimator estimator_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvtier::daemon
