// kvtier's C++ client; docs/using/client.md has a worked example.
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

// Closed when the last copy goes. What is stored in it stays.
using Namespace = std::shared_ptr<client::NamespaceState>;
// Unregistered when the last copy goes.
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
  std::string
      worker_name;  // For the daemon's log and status; empty for the program's name and process id.
};

struct LookupOptions {
  uint32_t have = 0;       // The length that the engine already has.
  std::string request_id;  // Acquire calls with one id count as one request, and share a lease.
  Duration lease_time{};   // Zero for 30 seconds.
  Duration timeout = std::chrono::seconds(2);
  // For a worker that looks up on behalf of others: the UUID of each shard's GPU. Only those GPUs'
  // pools count as the GPU tier. By default it is the GPU of this worker's own regions.
  std::vector<std::string> devices;
};

struct TransferOptions {
  uint32_t shard = 0;
  Duration timeout = std::chrono::seconds(30);
  bool progress = false;  // Keep PendingLoad::copied_length up to date.
  // For device regions: the cudaStream_t whose work so far last used the blocks. The transfer comes
  // after that work. Null is the default stream.
  void* stream = nullptr;
  // For a load of blocks of one device region: go through its planes as this many layers, and
  // signal each. See PendingLoad::AwaitLayer.
  uint32_t layers = 0;
};

struct ProbeResult {
  Hit hit;
  absl::Status status;
  Timings timings;
};

// One worker's link to the daemon. A cache fault never throws or outlasts a call's timeout: it
// gives a miss, or a short result, whose `status` says why. While the daemon is absent that
// happens at once. When it is back, the client attaches, opens and registers again by itself.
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
  absl::StatusOr<Namespace> Open(const NamespaceSpec& spec);
  // Fails for bad arguments and for what the daemon refuses, not because it is absent. Device
  // memory that the daemon cannot map is staged instead; see docs/using/gpu.md.
  absl::StatusOr<Region> Register(const std::vector<Buffer>& buffers, const Layout& layout = {});

  // Returns once neither the daemon nor the client touches the region, whose transfers must have
  // ended. The region cannot be used afterwards.
  absl::Status Unregister(const Region& region, Duration timeout = std::chrono::seconds(30));

  ProbeResult Probe(const Namespace& space, KeySpan keys, const LookupOptions& options = {});
  Lease Acquire(const Namespace& space, KeySpan keys, const LookupOptions& options = {});
  // Uses a lease that another worker holds. Only that worker can end it.
  Lease Join(const LeaseToken& token);

  // The fast path: the daemon copies straight to and from registered regions.
  PendingLoad Load(const Lease& lease, std::vector<Placement> placements,
                   const TransferOptions& options = {});
  PendingPublish Publish(const Namespace& space, KeySpan keys, std::vector<Placement> placements,
                         const TransferOptions& options = {});

  // For memory that cannot be shared, or must be free again by the deadline. They copy through a
  // staging region, or from a view with --arena-view, and never touch the caller's memory after
  // returning.
  LoadResult Restore(const Lease& lease, std::span<const Target> targets,
                     const TransferOptions& options = {});
  PublishResult Store(const Namespace& space, KeySpan keys, std::span<const Source> sources,
                      const TransferOptions& options = {});

  // The same with the bytes inside gRPC messages, which is slower but needs no shared memory.
  LoadResult Read(const Lease& lease, std::span<const Target> targets,
                  const TransferOptions& options = {});
  PublishResult Write(const Namespace& space, KeySpan keys, std::span<const Source> sources,
                      const TransferOptions& options = {});

  // With --arena-view there is no copy at all; otherwise it shows a copy in staging. `max_size`
  // asks for a smaller view than the daemon allows.
  View OpenView(const Lease& lease, uint32_t first_position, Bytes max_size = {},
                const TransferOptions& options = {});

  // The same in the GPU tier, with --share-gpu-pool. The pieces are device memory, and the work
  // that reads them must have finished before the view is closed.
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
