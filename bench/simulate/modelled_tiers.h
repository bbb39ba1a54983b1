#pragma once

#include <deque>
#include <functional>
#include <map>

#include "daemon/cache/cache.h"

namespace kvtier::bench {

// Bytes a second.
struct DeviceSpeeds {
  Bytes ram = GiB(40);  // A GPU's PCIe 5 link.
  Bytes ssd_read = GiB(3);
  Bytes ssd_write = MiB(1536);
};

// Carries out the cache core's orders in modelled time, and moves no bytes. Copies take turns on
// one bus, restores before publishes. The SSD serves one segment at a time, reads before writes,
// and its index commits as the daemon's does.
class ModelledTiers {
 public:
  using Listener = std::function<void(daemon::TransferId, const daemon::Event&)>;

  // Without `speeds`, nothing takes any time. `listener` may call the core.
  ModelledTiers(daemon::Cache& cache, std::optional<DeviceSpeeds> speeds, Listener listener)
      : cache_(cache), speeds_(speeds), listener_(std::move(listener)) {}

  // Actions of one moment run in the order in which they were scheduled.
  void At(Time time, std::function<void()> action);
  void RunUntilIdle();

  Time now() const { return now_; }
  Bytes ssd_written() const { return ssd_written_; }

 private:
  struct DiskJob {
    SegmentId segment;
    Bytes size;
  };

  Duration TimeFor(Bytes size, Bytes DeviceSpeeds::*speed, Duration latency) const;
  void ExecuteOrders();
  void Execute(const daemon::Order& order);
  void Execute(const daemon::StoreJob& job);
  void StartDisk();
  void ScheduleCommit(Duration delay);

  daemon::Cache& cache_;
  const std::optional<DeviceSpeeds> speeds_;
  const Listener listener_;
  std::multimap<Time, std::function<void()>> agenda_;
  Time now_;
  Time restores_done_;
  Time publishes_done_;
  std::deque<DiskJob> reads_;
  std::deque<DiskJob> writes_;
  bool disk_busy_ = false;
  uint64_t changes_ = 0;
  Time next_commit_ = Time::max();
  Bytes ssd_written_;
};

}  // namespace kvtier::bench
