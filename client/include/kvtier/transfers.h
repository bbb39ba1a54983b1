// Leases, transfers in progress and views. All of these handles may outlive their Client.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kvtier/results.h"

namespace kvtier {

namespace client {
struct LeaseState;
struct LoadState;
struct PublishState;
struct ViewState;
}  // namespace client

// Plain data that lets another worker, such as another rank, load by a lease.
struct LeaseToken {
  uint64_t id = 0;
  uint32_t have = 0;
  uint32_t length = 0;
};

// Keeps a hit in the cache until it is released or expires. Copies share the lease, and the last
// one to go releases it without blocking.
class Lease {
 public:
  const Hit& hit() const { return hit_; }
  uint32_t length() const { return token_.length; }
  bool is_hit() const { return token_.length > token_.have; }
  // Why the hit is shorter than what is stored, if it is.
  Decline declined() const { return declined_; }
  // Why the position after what is stored is missing.
  const Miss& miss() const { return miss_; }
  // Why the daemon could not be asked. A plain miss is OK.
  const absl::Status& status() const { return status_; }
  const Timings& timings() const { return timings_; }
  const LeaseToken& token() const { return token_; }

  // Ends the lease now, for every copy, and waits up to 2 seconds for the daemon. Returns whether
  // the lease was still in force. Does nothing to a miss, or to a lease that came from Join.
  bool Release();

 private:
  friend class Client;

  Hit hit_;
  Decline declined_ = Decline::kNone;
  Miss miss_;
  absl::Status status_;
  Timings timings_;
  LeaseToken token_;
  // Null for a miss, and for a lease that came from Join.
  std::shared_ptr<client::LeaseState> state_;
};

struct LoadResult {
  // The engine may use its cache up to this length, and computes the rest. After an error, this is
  // the length that the engine already had (LookupOptions::have).
  uint32_t valid_length = 0;
  Shortfall shortfall = Shortfall::kNone;
  absl::Status status;
  Timings timings;
};

// A load in progress. A result does not mean that the blocks are free: a daemon that stalled past
// the deadline can wake up and write into them. Give them back to the engine only after
// BlocksAreFree. Destroying this cancels the load but does not wait for that.
class [[nodiscard]] PendingLoad {
 public:
  PendingLoad(PendingLoad&&) noexcept = default;
  PendingLoad& operator=(PendingLoad&& other) noexcept;
  ~PendingLoad();

  // Returns by the load's deadline.
  LoadResult Wait() const;
  std::optional<LoadResult> Poll() const;
  // Every segment before this length is in place. Moves on early only with
  // TransferOptions::progress.
  uint32_t copied_length() const;

  // For a load with TransferOptions::layers. Returns true once that layer of every segment is in
  // place, or false if the load ends short; nothing of it may then be used before Wait. A later
  // layer can still fail.
  bool AwaitLayer(uint32_t layer) const;
  // Makes the cudaStream_t `stream` wait for the layer instead of this thread, so that the caller
  // can queue work ahead. The stream also goes on if the load fails or reaches its deadline, so
  // check the result of Wait before using what the stream computed.
  bool AwaitLayer(uint32_t layer, void* stream) const;

  // Whether nothing writes into the blocks any more; waits up to `wait` for that. It is true as
  // soon as the daemon has sent a result. After a timeout, a cancel or a lost connection, it is
  // true once the daemon has acknowledged the cancel or its process has exited. If the Client has
  // been destroyed, this call sends that cancel itself, and may wait 50 ms longer for the answer.
  bool BlocksAreFree(Duration wait = {}) const;
  void Cancel();

 private:
  friend class Client;
  explicit PendingLoad(std::shared_ptr<client::LoadState> state) : state_(std::move(state)) {}

  std::shared_ptr<client::LoadState> state_;
};

struct PublishResult {
  // One for each segment given. After an error all are kAbandoned, though some may be stored.
  std::vector<Outcome> outcomes;
  absl::Status status;
  Timings timings;
  // Segments of any worker that have left RAM before the SSD had them, since the previous result.
  uint64_t dropped_segments = 0;

  size_t Count(Outcome outcome) const;
};

// A publish in progress. The source must stay untouched until there is a result, or until this is
// abandoned or destroyed. Whatever the daemon reads after that is never stored.
class [[nodiscard]] PendingPublish {
 public:
  PendingPublish(PendingPublish&&) noexcept = default;
  PendingPublish& operator=(PendingPublish&& other) noexcept;
  ~PendingPublish();

  // Returns by the publish's deadline.
  PublishResult Wait() const;
  std::optional<PublishResult> Poll() const;
  // Does not block.
  void Abandon();

 private:
  friend class Client;
  explicit PendingPublish(std::shared_ptr<client::PublishState> state) : state_(std::move(state)) {}

  std::shared_ptr<client::PublishState> state_;
};

// Some of a lease's segments, in the daemon's memory or in a copy. If the lease ends while the view
// is open, the daemon may put other segments in their place. So use what you read only if Close
// returns true.
class View {
 public:
  struct Segment {
    uint32_t position = 0;
    uint32_t group = 0;
    std::vector<std::span<const std::byte>> pieces;  // Usually one.
  };

  const std::vector<Segment>& segments() const { return segments_; }
  // Where the next view starts; the lease's length when nothing is left.
  uint32_t end_position() const { return end_position_; }
  // With a shortfall or an error there is no next view.
  const LoadResult& result() const { return result_; }

  bool Close(Duration timeout = std::chrono::seconds(2));

 private:
  friend class Client;

  std::vector<Segment> segments_;
  uint32_t end_position_ = 0;
  LoadResult result_;
  std::shared_ptr<client::ViewState> state_;
};

}  // namespace kvtier
