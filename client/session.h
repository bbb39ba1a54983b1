#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/descriptor_socket.h"
#include "base/enum_array.h"
#include "client/channel.h"
#include "client/region.h"
#include "kvtier/v1/cache.pb.h"
#include "kvtier/v1/memory.pb.h"

namespace kvtier::client {

struct NamespaceState {
  const NamespaceSpec spec;
  const Digest digest;
  // Set by the first daemon to open it, and shown to every later one.
  std::atomic<uint64_t> generation = kUnknown;

  static constexpr uint64_t kUnknown = UINT64_MAX;
};

// One attachment to one run of the daemon, and what that run knows of this worker.
//
// Thread-safe.
class Session {
 public:
  // Waits for the daemon's answer until `closer` cancels.
  static absl::StatusOr<std::shared_ptr<Session>> Attach(const ClientOptions& options,
                                                         const std::shared_ptr<Canceller>& closer);
  // Returns why the attachment ended. Call once.
  absl::Status AwaitEnd();

  // Sets the request's token.
  template <typename Request>
  absl::Status Call(const char* method, Request& request, Proto& reply, Time deadline) const {
    request.set_worker_token(token());
    return channel_.Call(method, request, reply, deadline);
  }
  const Channel& channel() const { return channel_; }
  const std::string& token() const { return attached_.worker_token(); }
  bool has_arena_view() const { return attached_.arena_view(); }
  const v1::Limits& limits() const { return attached_.limits(); }
  uint64_t NextTransferId() { return ++last_transfer_id_; }

  // These tell the daemon at their first use in this session.
  absl::Status Open(NamespaceState& space, Time deadline);
  absl::Status Register(const RegionState& region, Time deadline);
  // The daemon's RAM or GPU tier, mapped into this process.
  absl::StatusOr<std::shared_ptr<const std::byte>> MapTier(Tier tier, Time deadline);

  absl::Status Describe(const Namespace& space, KeySpan keys, v1::Chain& out, Time deadline);
  absl::Status Describe(const std::vector<Placement>& placements,
                        google::protobuf::RepeatedPtrField<v1::Placement>& out, Time deadline);

  absl::Status Unregister(uint64_t region, Time deadline);
  // Returns whether the lease had held.
  bool Release(uint64_t lease, Time deadline) const;

  // Returns true once the transfer can no longer touch this worker's memory, or false when the
  // client closes first.
  bool CancelTransfer(uint64_t transfer_id) const;

 private:
  Session(std::string runtime_dir, Channel channel, std::shared_ptr<Canceller> closer)
      : runtime_dir_(std::move(runtime_dir)),
        channel_(std::move(channel)),
        closer_(std::move(closer)) {}

  struct MemoryAnswer {
    uint64_t descriptor_id;
    UniqueFd fd;
  };
  absl::StatusOr<MemoryAnswer> AskForMemory(v1::MemoryAction action, int fd, Time deadline) const;

  absl::Status Describe(const gpu::Export& buffer, v1::Buffer& out, Time deadline) const;
  absl::StatusOr<std::shared_ptr<const std::byte>> MapArena(Time deadline) const;
  absl::StatusOr<std::shared_ptr<const std::byte>> MapGpuPool() const;

  const std::string runtime_dir_;
  const Channel channel_;
  const std::shared_ptr<Canceller> closer_;
  std::unique_ptr<Stream> attachment_;
  v1::AttachReply attached_;
  UniqueFd exit_signal_;
  std::atomic<uint64_t> last_transfer_id_ = 0;

  Mutex mutex_;
  absl::flat_hash_map<Digest, uint64_t> generations_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<uint64_t> regions_ ABSL_GUARDED_BY(mutex_);
  PerTier<std::shared_ptr<const std::byte>> mapped_tiers_ ABSL_GUARDED_BY(mutex_);
};

// For calls that give something back, and whose failure leaves it to expire.
inline constexpr std::chrono::seconds kCleanUpTime{2};

inline absl::Status NoResult() {
  return absl::InternalError("the daemon ended the call without a result");
}

inline PublishResult FailedPublish(size_t segments, absl::Status status) {
  return {std::vector(segments, Outcome::kAbandoned), std::move(status)};
}

LoadResult FromProto(const v1::LoadResult& result);
PublishResult FromProto(const v1::PublishResult& result);

}  // namespace kvtier::client
