#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "base/descriptor_socket.h"
#include "client/channel.h"
#include "client/region.h"
#include "kvtier/v1/cache.pb.h"
#include "kvtier/v1/memory.pb.h"

namespace kvtier::client {

class DeviceStaging;

struct NamespaceState {
  ~NamespaceState();

  const std::weak_ptr<Connection> connection;
  const uint64_t id;
  const NamespaceSpec spec;
  const Digest digest;
  // Rises when an operator invalidates the namespace. The client shows the first value that it got
  // to every later daemon, which refuses the namespace if it has been invalidated since.
  std::atomic<uint64_t> generation = kUnknown;

  static constexpr uint64_t kUnknown = UINT64_MAX;
};

// The worker's Attach call to one run of the daemon, together with the namespaces and regions that
// the worker has set up in that run. A restarted daemon knows none of them, and gets a new Session.
//
// Thread-safe.
class Session {
 public:
  // Waits for the daemon's answer until `closer` cancels.
  static absl::StatusOr<std::shared_ptr<Session>> Attach(const ClientOptions& options,
                                                         const std::shared_ptr<Canceller>& closer);
  // Returns why the attachment ended. Call once.
  absl::Status AwaitEnd();

  // Makes a unary call, after putting the worker's token into the request.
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

  // Open and Register call the daemon only the first time that this session sees their argument.
  absl::Status Open(NamespaceState& space, Time deadline);
  // Returns null if the daemon copies to the region itself, or else the GPU's staging areas.
  absl::StatusOr<std::shared_ptr<DeviceStaging>> Register(const RegionState& region, Time deadline);
  // Registers all of a call's regions. If any of them needs staging, the whole call is staged.
  absl::StatusOr<std::shared_ptr<DeviceStaging>> Register(const std::vector<Placement>& placements,
                                                          Time deadline);
  // The daemon's RAM tier, or a pool of its GPU tier, mapped into this process.
  absl::StatusOr<std::shared_ptr<const std::byte>> MapArena(Time deadline);
  absl::StatusOr<std::shared_ptr<const std::byte>> MapGpuPool(const v1::GpuPool& pool,
                                                              Time deadline);

  absl::Status Describe(const Namespace& space, KeySpan keys, v1::Chain& out, Time deadline);

  // Closes the namespace, unless other NamespaceStates than `user` have it open.
  void Close(const Digest& digest, uint64_t user);
  absl::Status Unregister(uint64_t region, Time deadline);
  // The bare calls, for staging areas.
  absl::Status SendRegister(const RegionState& region, const v1::Staging* staging,
                            Time deadline) const;
  absl::Status SendUnregister(uint64_t region, Time deadline) const;
  // Returns whether the lease had held.
  bool Release(uint64_t lease, Time deadline) const;

  // Returns true once the transfer can no longer touch this worker's memory, or false when the
  // client closes first.
  bool CancelTransfer(uint64_t transfer_id) const;
  // One attempt at the same, on a new connection, so that it also works after the client has
  // closed.
  bool TryCancelTransfer(uint64_t transfer_id, Time deadline,
                         std::shared_ptr<Canceller> closer = std::make_shared<Canceller>()) const;

 private:
  Session(std::string runtime_dir, Channel channel, std::shared_ptr<Canceller> closer)
      : runtime_dir_(std::move(runtime_dir)),
        channel_(std::move(channel)),
        closer_(std::move(closer)) {}

  struct MemoryAnswer {
    uint64_t descriptor_id;
    UniqueFd fd;
  };
  absl::StatusOr<MemoryAnswer> AskForMemory(v1::MemoryAction action, int fd, Time deadline,
                                            const std::string& device = "") const;
  absl::StatusOr<uint64_t> Give(int fd, Time deadline) const;
  // `device` is empty for the arena.
  absl::StatusOr<std::shared_ptr<const std::byte>> MapOnce(
      const std::string& device,
      absl::FunctionRef<absl::StatusOr<std::shared_ptr<const std::byte>>()> map);

  // In session_regions.cc.
  absl::Status Describe(const gpu::Export& buffer, v1::Buffer& out, Time deadline) const;
  absl::StatusOr<std::shared_ptr<DeviceStaging>> ChoosePath(const RegionState& region,
                                                            Time deadline);
  std::shared_ptr<DeviceStaging> StagingOn(const gpu::Device* device)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  struct OpenedNamespace {
    uint64_t generation = NamespaceState::kUnknown;
    absl::flat_hash_set<uint64_t> users;
  };

  const std::string runtime_dir_;
  const Channel channel_;
  const std::shared_ptr<Canceller> closer_;
  std::unique_ptr<Stream> attachment_;
  v1::AttachReply attached_;
  UniqueFd exit_signal_;
  std::atomic<uint64_t> last_transfer_id_ = 0;

  std::timed_mutex changing_regions_;  // Held over the calls, so that they arrive in order.
  Mutex mutex_;
  Condition closed_;
  absl::flat_hash_map<Digest, OpenedNamespace> namespaces_ ABSL_GUARDED_BY(mutex_);
  size_t closing_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_map<uint64_t, std::shared_ptr<DeviceStaging>> regions_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::shared_ptr<const std::byte>> mapped_ ABSL_GUARDED_BY(mutex_);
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
