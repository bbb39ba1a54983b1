#pragma once

#include <memory>

#include "daemon/remote/fetch_plan.h"
#include "daemon/remote/object_format.h"
#include "daemon/transfer/driver.h"

namespace kvtier::daemon {

// A chain that a worker has named, with what the cache knew of its namespace at that moment.
struct SharedPrompt {
  double SecondsToCompute(uint32_t from, uint32_t to) const {
    const Tokens per_position = space.shape.tokens_per_segment;
    return prefill.SecondsFor(per_position * from, per_position * (to - from));
  }
  ObjectId IdOf(SegmentPlace place) const {
    return {space, KeySpan(keys)[place.position], place.slot};
  }

  NamespaceRecord space;
  KeyChain keys;
  PrefillCurve prefill;
};

// The local cache, as the shared store's worker sees it. Its looks and loans are no requests, and
// tell the policy nothing. What it publishes counts like any other publish of that namespace.
//
// Thread-safe.
class LocalCache {
 public:
  // A prompt whose namespace the worker keeps open. Once the namespace's generation has changed,
  // every call fails, so that no segment passes from one generation to another.
  class Opened {
   public:
    ~Opened();
    Opened(const Opened&) = delete;
    Opened& operator=(const Opened&) = delete;

    absl::Status StartPublish(Transfer& transfer, SegmentPlace place, Bytes size,
                              std::string_view note) const;

    LocalCache& local;
    const SharedPrompt& prompt;
    Survey survey;  // As it was at the opening.

   private:
    friend class LocalCache;
    Opened(LocalCache& of, const SharedPrompt& opened) : local(of), prompt(opened) {}
    absl::Status CheckGeneration(const Cache& cache) const;
  };

  // Keeps one segment in RAM, unless the cache needs it back; see IsIntact.
  class Loan {
   public:
    ~Loan();
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;

    // Whether the bytes have stayed in place until now.
    bool IsIntact() const;

    Bytes size;
    ExtentList extents;
    std::string note;

   private:
    friend class LocalCache;
    explicit Loan(LocalCache& local) : local_(local) {}

    LocalCache& local_;
    const LeaseId lease_{RandomId()};
    TransferId view_{};
  };

  LocalCache(Driver& driver, std::shared_ptr<Worker> worker)
      : driver_(driver), worker_(std::move(worker)) {}
  ~LocalCache() { driver_.Detach(*worker_); }
  LocalCache(const LocalCache&) = delete;
  LocalCache& operator=(const LocalCache&) = delete;

  // `prompt` must outlive the result.
  absl::StatusOr<std::unique_ptr<Opened>> Open(const SharedPrompt& prompt);
  // Reads the segment from the SSD if it must.
  absl::StatusOr<std::unique_ptr<Loan>> Borrow(const Opened& from, SegmentPlace place);

  Driver& driver() const { return driver_; }
  const std::shared_ptr<Worker>& worker() const { return worker_; }

  // How long to wait for room in RAM, or for the SSD.
  static constexpr std::chrono::seconds kPatience{2};

 private:
  Driver& driver_;
  const std::shared_ptr<Worker> worker_;
  Mutex mutex_;
  absl::flat_hash_map<Digest, size_t> openings_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvtier::daemon
