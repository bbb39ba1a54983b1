// The cache core's settings and requests.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "kvtier/keys.h"
#include "kvtier/namespace.h"
#include "kvtier/results.h"
#include "policy/types.h"

namespace kvtier::daemon {

// The driver chooses all of these, and never uses one twice.
enum class WorkerId : uint64_t {};
enum class LeaseId : uint64_t {};
enum class TransferId : uint64_t {};

// Numbers the GPU tier's pools, of which each GPU has one at most.
using GpuPoolId = uint8_t;

struct CacheConfig {
  // Settings that suit tiers of these sizes. Zero for `ssd` means no SSD tier.
  static CacheConfig For(Bytes ram, Bytes ssd, Bytes index);

  Bytes gpu;  // Of each pool.
  size_t gpu_pools = 1;
  Bytes ram;
  Bytes ssd;
  // What the index's records may cost; see IndexCost.
  Bytes index;
  // Kept free by evicting ahead of need, since freed space is usable only after a commit.
  Bytes ssd_headroom;
  // How far a restore reads ahead of its copies, and how much is being written at once.
  Bytes io_window;
  // One transfer's copies in flight. Small, so that transfers take turns.
  Bytes copy_window = MiB(16);
  // The same for device memory, where the bus is faster and an order takes longer to arrive.
  Bytes device_copy_window = MiB(64);
  // How long a load waits for one segment's room before it drops others from RAM unwritten. A
  // publish waits until its deadline instead.
  Duration patience = std::chrono::milliseconds(200);
  // How long the SSD may finish nothing before it is taken out of service.
  Duration ssd_timeout = std::chrono::seconds(20);
  // Caps the segments and the tree's nodes, and with them the memory that metadata takes.
  size_t max_entries = 0;
  PolicyConfig policy;
  // The policy's clock moves only with Cache::SetPolicyClock.
  bool given_policy_clock = false;
};

enum class SsdCondition : uint8_t { kInService, kReadOnly, kOutOfService };

inline std::string_view Name(SsdCondition condition) {
  return NameFrom(condition, {"in_service", "read_only", "out_of_service"});
}

struct ChainRef {
  Digest space{};
  KeySpan keys;
  std::optional<uint64_t> generation;  // As OpenNamespace gave it.
};

// For each shard, the pool on the GPU that will load it, if that has one. A single entry stands for
// every shard, and none for workers without a pool.
using LoaderPools = std::vector<std::optional<GpuPoolId>>;

struct AcquireCall {
  WorkerId worker{};
  ChainRef chain;
  uint32_t have = 0;
  std::string_view request_id;
  Duration lease_time{};
  LeaseId fresh_id{};  // For the lease, unless an earlier one is repeated.
  LoaderPools pools;
};

struct Acquired {
  Hit hit;
  LeaseId lease{};  // Zero on a miss.
  Decline declined = Decline::kNone;
  bool repeated = false;  // The request had been counted before.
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
  std::optional<GpuPoolId> pool;  // That of the same GPU.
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
};

}  // namespace kvtier::daemon
