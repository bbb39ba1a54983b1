#pragma once

#include <deque>
#include <functional>
#include <future>
#include <vector>

#include "client/device_staging.h"
#include "client/exchanges.h"
#include "client/stream_order.h"

namespace kvtier::client {

// One load or publish through staging areas, in batches of whole segments. It is a pipeline: the
// daemon copies one area while this process copies another. The daemon never sees the blocks.
//
// Not thread-safe. Destroying it waits until neither side touches blocks or areas on its behalf.
class StagedTransfer {
 public:
  // All arguments must outlive it.
  StagedTransfer(Session& session, DeviceStaging& staging, const std::vector<Placement>& placements,
                 const StreamOrder& order, Time deadline, Canceller& canceller);
  ~StagedTransfer();

  // Call one of the two, once. Both return by the deadline; the requests lack their placements.
  // `progress` gets each length up to which all segments are in place.
  absl::StatusOr<LoadResult> Load(const v1::LoadRequest& request,
                                  const std::function<void(uint32_t)>& progress);
  absl::StatusOr<PublishResult> Publish(const v1::PublishBegin& begin);

  // After an error, this process's own copies may still be running. False if some are at the
  // deadline.
  bool AwaitOwnCopies(Time deadline) const;

 private:
  struct Batch {
    std::span<const size_t> indices;  // Into `placements_`.
    std::vector<Placement> in_area;
    std::shared_ptr<DeviceStaging::Area> area;
    bool was_copied = false;  // Some of its copies have been queued, at least.
    std::optional<gpu::Event> copied;
    // The daemon's half, on a thread of its own: a publish must be confirmed without delay.
    std::future<LoadEnd> load;
    std::future<absl::StatusOr<PublishResult>> publish;
    uint64_t open_transfer = 0;
  };

  absl::Status Measure();
  // Adds the next batch, if there is one. It waits for an area only if it holds none, so that
  // transfers cannot wait for each other.
  absl::StatusOr<Batch*> AddBatch(DeviceStaging::Use use);
  // Queues this process's half of the batch, for the segments before position `end`.
  absl::Status Copy(Batch& batch, bool to_blocks, uint32_t end = UINT32_MAX);

  Session& session_;
  DeviceStaging& staging_;
  const std::vector<Placement>& placements_;
  const StreamOrder& order_;
  const Time deadline_;
  Canceller& canceller_;
  std::vector<Bytes> sizes_;
  std::vector<size_t> by_position_;
  std::span<const size_t> unbatched_;
  std::deque<Batch> batches_;
};

}  // namespace kvtier::client
