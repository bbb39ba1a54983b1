// The cache core does no I/O itself. It gives orders, and its driver carries them out and reports
// each result to Cache::Complete. The driver must keep the order of one store's index changes, and
// of one transfer's notices; everything else may finish in any order.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "daemon/cache/counters.h"
#include "daemon/cache/departures.h"
#include "daemon/cache/traffic.h"
#include "daemon/cache/types.h"
#include "policy/costs.h"
#include "policy/decisions.h"
#include "storage/ssd/index_records.h"
#include "storage/ssd/reclaim.h"

namespace kvtier::daemon {

enum class Cause : uint8_t {
  kRequest,
  kReadAhead,
  kWriteBehind,
  kDemotion,
  kPromotion,
  kMaintenance
};
inline constexpr size_t kCauseCount = 6;

inline std::string_view Name(Cause cause) {
  return NameFrom(
      cause, {"request", "read-ahead", "write-behind", "demotion", "promotion", "maintenance"});
}

// Answered by ReadDone.
struct ReadSegment {
  SegmentId segment;
  Cause cause;
  SegmentIdentity identity;
  ExtentList ram;
  ExtentList ssd;
  uint64_t checksum;
  Duration waited;  // For room in RAM.
  Flow flow;
};

// Answered by WriteDone.
struct WriteSegment {
  SegmentId segment;
  Cause cause;
  SegmentIdentity identity;
  ExtentList ram;
  ExtentList ssd;
  Time queued;
  Flow flow;
};

enum class Direction : uint8_t { kToWorker, kFromWorker };

struct CopyItem {
  size_t request_index;  // Into the call's segments.
  Bytes size;
  ExtentList extents;
  Tier tier = Tier::kRam;
};

// Answered by CopyDone, with the same `batch`.
struct CopySegments {
  TransferId transfer;
  Direction direction;
  size_t batch;
  std::vector<CopyItem> items;
  Duration waited{};  // For room in RAM.
  Flow flow;
};

// From RAM into the GPU tier. Answered by PromotionDone.
struct PromoteSegment {
  SegmentId segment;
  Bytes size;
  ExtentList ram;
  GpuPoolId pool;
  ExtentList gpu;
};

// A view has ended, and with it the worker's reading. Needs no answer.
struct ViewClosed {
  Tier tier;
  uint64_t segments;
  Bytes size;
  Time opened;
  bool copied;
};

// A store's changes are numbered from 1 as they are ordered, and answered by CommitDone.
struct ChangeIndex {
  IndexChange change;
};

// Somebody waits for the changes so far, so the store should commit them now.
struct CommitIndex {};

// Reads and syncs something, to see whether the store works again. Answered by ProbeDone.
struct ProbeStore {};

// Copies bytes within the data file. Answered by ResizeDone.
struct MoveExtents {
  std::vector<SsdMove> moves;
};

// Gives disk space back, and applies the index's present limits. Answered by ResizeDone.
struct ResizeStore {
  ExtentList holes;
  Bytes solid_below;  // Space beyond this may be out of use, so it is not allocated ahead.
  Reclaim reclaim = Reclaim::kExcess;
};

using StoreJob = std::variant<ReadSegment, WriteSegment, ChangeIndex, CommitIndex, ProbeStore,
                              MoveExtents, ResizeStore>;

struct StoreOrder {
  StoreId store;
  StoreJob job;
};

struct LoadProgress {
  uint32_t copied_length;
};

struct LoadFinished {
  uint32_t valid_length;
  Shortfall shortfall;
  Timings timings;  // Of the SSD reads that served it.
};

struct ViewedSegment {
  SegmentRef ref;
  ExtentList extents;
};

// The segments stay in place until the view is closed or its lease ends.
struct ViewReady {
  std::vector<ViewedSegment> segments;
  uint32_t end_position;
  uint32_t lease_length;
  LoadFinished result;
  std::optional<GpuPoolId> pool;  // For a view of the GPU tier.
};

// Answered by Cache::Confirm or Cache::Cancel.
struct PublishStaged {
  bool is_last = false;
};

// The transfer is over but for copies that are still open. The driver may skip them, as failed.
struct Abandoned {};

struct PublishFinished {
  std::vector<Outcome> outcomes;
};

// Also ends a resize.
struct FlushFinished {
  absl::Status status;
};

using Event = std::variant<LoadProgress, LoadFinished, ViewReady, PublishStaged, Abandoned,
                           PublishFinished, FlushFinished>;

// News for whoever started a transfer.
struct Notice {
  TransferId transfer;
  Event event;
};

using Order = std::variant<StoreOrder, CopySegments, PromoteSegment, ViewClosed, Notice>;

struct ReadDone {
  SegmentId segment;
  absl::Status status;  // kDataLoss says that the segment is damaged.
  Timings timings;
};

struct WriteDone {
  SegmentId segment;
  absl::Status status;
  uint64_t checksum = 0;
  Bytes unused;  // How much of the ordered space, at its end, the codec has saved.
};

struct CommitDone {
  StoreId store;
  absl::Status status;
  uint64_t changes;  // All that are durable so far, whether or not this commit succeeded.
};

struct ProbeDone {
  StoreId store;
  absl::Status status;
};

struct ResizeDone {
  StoreId store;
  absl::Status status;
};

// A failed copy ends its transfer.
struct CopyDone {
  TransferId transfer;
  size_t batch;
  bool succeeded;
  std::optional<GpuPoolId> broken_pool;  // A device error may have damaged what this pool holds.
};

// A failure empties the pool.
struct PromotionDone {
  GpuPoolId pool;
  SegmentId segment;
  bool succeeded;
};

using OrderDone =
    std::variant<ReadDone, WriteDone, CommitDone, ProbeDone, ResizeDone, CopyDone, PromotionDone>;

// Starting a segment's transfer may evict, which takes a microsecond or two. So one call into the
// core starts only this many for a load, a publish or a store, and their completions start more.
inline constexpr size_t kStartsInAStep = 16;

// What all parts of the core share.
struct CoreContext {
  CacheConfig config;
  Time now;
  std::vector<Order> orders;
  CacheCounters counters;
  Costs costs{config.policy};
  DecisionLog decisions;
  Tenants tenants{config.quotas, config.tenant_idle_time};
  SeriesTable series;
  Departures departures{config.max_entries};

  void Log(Action action, Tier tier, const SegmentFacts& segment, const Judgement& why) {
    decisions.Add(now, action, tier, costs.facts(segment.space).model, 1, segment.size, why);
  }

  void NoteActive(Tenant& tenant) { tenants.NoteActive(tenant, unix_time(), unix_time()); }

  void Notify(TransferId transfer, Event event) {
    orders.emplace_back(Notice{transfer, std::move(event)});
  }
  void Tell(StoreId store, StoreJob job) { orders.emplace_back(StoreOrder{store, std::move(job)}); }

  UnixTime unix_time() const { return std::chrono::floor<UnixTime>(now - config.unix_epoch); }
};

}  // namespace kvtier::daemon
