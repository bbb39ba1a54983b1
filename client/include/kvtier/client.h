// kvtier's C++ client; docs/using/client.md has a worked example.
//
// A segment is the KV cache of one run of tokens, and `keys` has one key for each segment of a
// prompt. Positions and lengths count segments. A worker opens a namespace and registers its memory
// once. For each request it then acquires a lease on the cached prefix, loads that prefix, computes
// the rest and publishes it.
#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kvtier/keys.h"
#include "kvtier/layout.h"
#include "kvtier/memory.h"
#include "kvtier/namespace.h"
#include "kvtier/report.h"
#include "kvtier/transfers.h"

namespace kvtier {

namespace client {
class Connection;
class Staging;
struct NamespaceState;
struct RegionState;
}  // namespace client

// An open namespace: the segments of one model in one KV format. Destroying the last copy of this
// handle closes the namespace. Its segments stay in the cache.
using Namespace = std::shared_ptr<client::NamespaceState>;
// Memory that the daemon may copy to and from. Destroying the last copy of this handle unregisters
// the region in the background.
using Region = std::shared_ptr<client::RegionState>;

// Where one segment lies in a region.
struct Placement {
  uint32_t position = 0;
  uint32_t group = 0;
  Region region;
  Footprint footprint;
};

// One segment in memory that the daemon cannot see.
template <typename Byte>
struct SegmentBytes {
  uint32_t position = 0;
  uint32_t group = 0;
  std::span<Byte> bytes;
};
using Source = SegmentBytes<const std::byte>;
using Target = SegmentBytes<std::byte>;

struct ClientOptions {
  std::string runtime_dir;  // Empty to find the daemon.
  // Shown in the daemon's log and status. By default, the program's name and process id.
  std::string worker_name;
};

struct LookupOptions {
  uint32_t have = 0;       // The length of the prefix that the engine already has.
  std::string request_id;  // Acquire calls with one id count as one request, and share a lease.
  Duration lease_time{};   // Zero for 30 seconds.
  Duration timeout = std::chrono::seconds(2);
  // For a scheduler that looks up on behalf of its ranks: the UUID of each shard's GPU. A segment
  // counts as a hit in the GPU tier only if it is on that GPU. By default, the GPU of this worker's
  // own regions is used.
  std::vector<std::string> devices;
  // For Acquire: the prompt's tokens after its last key, so that hit rates are of the whole prompt.
  Tokens tail;
};

struct TransferOptions {
  uint32_t shard = 0;
  Duration timeout = std::chrono::seconds(30);
  bool progress = false;  // Keep PendingLoad::copied_length up to date.
  // For device regions: the cudaStream_t that last used the blocks. The transfer starts after the
  // work that is queued on that stream at the time of the call. Null is the default stream.
  void* stream = nullptr;
  // For a load into blocks of one device region: split the region's planes into this many layers,
  // and copy layer by layer, so that the engine can start early. See PendingLoad::AwaitLayer.
  uint32_t layers = 0;
};

struct ProbeResult {
  Hit hit;
  absl::Status status;
  Timings timings;
};

// One worker's link to the daemon. When the cache fails, a call does not throw and does not outlast
// its timeout. It returns a miss or a short result, whose `status` says why. While no daemon runs,
// calls return at once. When the daemon is back, the client attaches again by itself, and opens its
// namespaces and registers its regions there.
//
// Thread-safe. Create it after any fork.
class Client {
 public:
  explicit Client(const ClientOptions& options = {});
  ~Client();
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;

  // OK if the daemon is there; otherwise why not.
  absl::Status CheckDaemon(Duration timeout = std::chrono::seconds(2));

  // Fails only for a bad `spec`. If the daemon cannot open it now, each later call tries again.
  absl::StatusOr<Namespace> Open(const NamespaceSpec& spec,
                                 Duration timeout = std::chrono::seconds(10));
  // Fails for bad arguments and for what the daemon refuses, but not because the daemon is absent
  // or slow. If the daemon cannot map device memory, the client copies that memory itself, through
  // a staging area; see docs/using/gpu.md.
  absl::StatusOr<Region> Register(const std::vector<Buffer>& buffers, const Layout& layout = {},
                                  Duration timeout = std::chrono::seconds(10));

  // Returns once neither the daemon nor the client touches the region, whose transfers must have
  // ended. After an error, call it again. Either way the region cannot be used any more.
  absl::Status Unregister(const Region& region, Duration timeout = std::chrono::seconds(30));

  // Asks how long a prefix of `keys` is stored, without any effect on the cache.
  ProbeResult Probe(const Namespace& space, KeySpan keys, const LookupOptions& options = {});
  // Like Probe, but also keeps the hit from being evicted until the lease ends. The hit is shorter
  // than what is stored if the policy expects computing to be faster.
  Lease Acquire(const Namespace& space, KeySpan keys, const LookupOptions& options = {});
  // Lets this worker load by another worker's lease. Only that worker can release the lease.
  Lease Join(const LeaseToken& token);

  // The fast path: the daemon copies straight to and from registered regions.
  PendingLoad Load(const Lease& lease, std::vector<Placement> placements,
                   const TransferOptions& options = {});
  PendingPublish Publish(const Namespace& space, KeySpan keys, std::vector<Placement> placements,
                         const TransferOptions& options = {});

  // For memory that cannot be registered, or that must be free again by the deadline: these calls
  // never touch the caller's memory after returning. The bytes pass through a staging area of the
  // client's. If the daemon runs with --arena-view, Restore copies straight from the RAM tier.
  LoadResult Restore(const Lease& lease, std::span<const Target> targets,
                     const TransferOptions& options = {});
  PublishResult Store(const Namespace& space, KeySpan keys, std::span<const Source> sources,
                      const TransferOptions& options = {});

  // Like Restore and Store, with the bytes inside gRPC messages: slower, but no memory is shared.
  LoadResult Read(const Lease& lease, std::span<const Target> targets,
                  const TransferOptions& options = {});
  PublishResult Write(const Namespace& space, KeySpan keys, std::span<const Source> sources,
                      const TransferOptions& options = {});

  // Shows leased segments from `first_position` on. If the daemon runs with --arena-view, they are
  // read in place in its RAM tier; otherwise the view shows a copy. `max_size` asks for a smaller
  // view than the daemon allows.
  View OpenView(const Lease& lease, uint32_t first_position, Bytes max_size = {},
                const TransferOptions& options = {});

  // Like OpenView, in the GPU tier of a daemon with --share-gpu-pool. The pieces are device memory,
  // and the work that reads them must have finished before the view is closed.
  View OpenGpuView(const Lease& lease, uint32_t first_position,
                   const TransferOptions& options = {});

  // Feeds the daemon's metrics. Nothing else depends on it.
  absl::Status Report(const RequestReport& report, Duration timeout = std::chrono::seconds(2));
  // Also teaches the policy what a prefill costs in that namespace.
  absl::Status Report(const Namespace& space, const RequestReport& report,
                      Duration timeout = std::chrono::seconds(2));

 private:
  View OpenViewOf(Tier tier, const Lease& lease, uint32_t first_position, Bytes max_size,
                  const TransferOptions& options);

  std::shared_ptr<client::Connection> connection_;
  std::shared_ptr<client::Staging> staging_;
};

}  // namespace kvtier
