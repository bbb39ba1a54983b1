// The cache core's settings and requests.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "daemon/cache/quota.h"
#include "kvtier/keys.h"
#include "kvtier/namespace.h"
#include "kvtier/results.h"
#include "policy/types.h"
#include "storage/numa.h"
#include "storage/ssd/index_records.h"

namespace kvtier::daemon {

// The driver chooses all of these, and never uses one twice.
enum class WorkerId : uint64_t {};
enum class LeaseId : uint64_t {};
enum class TransferId : uint64_t {};

// Numbers the GPU tier's pools, of which each GPU has one at most.
using GpuPoolId = uint8_t;

// One bit for each store of the SSD tier.
using StoreSet = uint64_t;
inline constexpr size_t kMaxStores = 64;

// What the core may use of one store.
struct StoreSize {
  static StoreSize For(Bytes data, Bytes index) {
    return {data, index, std::min(data / 256, MiB(256))};
  }

  Bytes data;
  Bytes index;  // What the index's records may cost together; see IndexCost.
  // Kept free by evicting ahead of need, since freed space is usable only after a commit.
  Bytes headroom;
};

struct CacheConfig {
  // Settings that suit tiers of these sizes.
  static CacheConfig For(Bytes ram, std::vector<StoreSize> stores);

  Bytes gpu;  // Of each pool.
  size_t gpu_pools = 1;
  Bytes ram;
  size_t numa_nodes = 1;          // Each has an equal part of RAM.
  std::vector<StoreSize> stores;  // As they begin. Empty without an SSD tier.
  // How far a restore reads ahead of its copies.
  Bytes read_window;
  // How much each store writes at once.
  Bytes write_window;
  // One transfer's copies in flight. Small, so that transfers take turns.
  Bytes copy_window = MiB(16);
  // The same for device memory, where the bus is faster and an order takes longer to arrive.
  Bytes device_copy_window = MiB(64);
  // How long a load that needs RAM waits for other segments to be written, before it drops them
  // unwritten. A publish waits until its deadline instead.
  Duration longest_wait_for_write = std::chrono::milliseconds(200);
  // How long a store may finish nothing before it is taken out of service.
  Duration ssd_timeout = std::chrono::seconds(20);
  // Caps the segments and the tree's nodes, and with them the memory that metadata takes.
  size_t max_entries = 0;
  // The stores' sizes are a default that will be raised to fit what they hold, so no recovered pin
  // is dropped for lack of room.
  bool keeps_recovered_pins = false;
  // When the Unix time was zero, by the clock that Cache::AdvanceTo gives.
  Time unix_epoch;
  PolicyConfig policy;
  // The policy's clock moves only with Cache::SetPolicyClock.
  bool given_policy_clock = false;
  Quotas quotas;  // As they begin.
  // A tenant that makes no request or publish for so long keeps only its reserves.
  Duration tenant_idle_time = std::chrono::hours(1);
  bool keeps_notes = false;
  // A watch that falls further behind than this many keys begins again with a snapshot.
  size_t most_unread_changes = 65536;
};

// From best to worst.
enum class SsdCondition : uint8_t { kInService, kReadOnly, kOutOfService };

inline std::string_view Name(SsdCondition condition) {
  return NameFrom(condition, {"in_service", "read_only", "out_of_service"});
}

using GenerationOf = absl::FunctionRef<uint64_t(const NamespaceRecord&)>;

struct ChainRef {
  Digest space{};
  KeySpan keys;
  std::optional<uint64_t> generation;  // As OpenNamespace gave it.
};

// For each shard, the GPU tier's pool on the GPU that will load the shard, if that GPU has a pool.
// A single entry stands for every shard. The list is empty for workers that have no pool.
using LoaderPools = std::vector<std::optional<GpuPoolId>>;

struct AcquireCall {
  WorkerId worker{};
  ChainRef chain;
  uint32_t have = 0;  // The leading positions that the engine has already.
  std::string_view request_id;
  Duration lease_time{};
  LeaseId fresh_id{};  // For the lease, unless an earlier one is repeated.
  LoaderPools pools;
  std::optional<NumaIndex> numa_node;  // Of the memory that the hit will be loaded into.
  Tokens tail;                         // Of the prompt, after its last key.
};

struct Acquired {
  Hit hit;
  LeaseId lease{};  // Zero on a miss.
  Decline declined = Decline::kNone;
  bool repeated = false;  // The request had been counted before.
  Miss miss;
};

// One segment of a load or publish.
struct SegmentRef {
  uint32_t position = 0;
  uint32_t group = 0;
  Bytes size;
};

// Where a transfer's regions are.
struct Site {
  bool on_device = false;
  std::optional<GpuPoolId> pool;  // The GPU tier's pool on the regions' GPU.
  std::optional<NumaIndex> numa_node;
};

struct LoadCall {
  TransferId transfer{};
  WorkerId worker{};
  LeaseId lease{};
  uint32_t shard = 0;
  std::vector<SegmentRef> segments;
  Site site;
  // Copy all segments in one order if RAM allows, so that the driver can go layer by layer.
  bool in_one_batch = false;
};

struct ViewCall {
  TransferId transfer{};
  WorkerId worker{};
  LeaseId lease{};
  uint32_t shard = 0;
  uint32_t first_position = 0;
  Bytes max_size;  // Zero for as large as allowed.
  Tier tier = Tier::kRam;
  bool copied_by_driver = false;
  std::optional<GpuPoolId> preferred_pool;
};

struct PlacedNote {
  uint32_t position = 0;
  std::string_view data;
};

struct PublishCall {
  TransferId transfer{};
  WorkerId worker{};
  ChainRef chain;
  uint32_t shard = 0;
  std::vector<SegmentRef> segments;
  Time deadline;
  // The request's name for `segments`, for error messages.
  std::string_view field = "placements";
  Site site;
  std::vector<PlacedNote> notes;
};

}  // namespace kvtier::daemon
