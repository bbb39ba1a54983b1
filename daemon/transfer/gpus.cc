#include "daemon/transfer/gpus.h"

#include <algorithm>

#include "base/errors.h"
#include "base/limits.h"
#include "base/size_text.h"
#include "gpu/export.h"
#include "gpu/utilization.h"
#include "gpu/vmm.h"

namespace kvtier::daemon {
namespace {

// `layer` of `layers`; a load that does not go layer by layer has one.
void PlanCopies(const std::vector<Placement>& placements, const CopySegments& order,
                gpu::Address pool, size_t layer, size_t layers, gpu::CopyList& list) {
  for (const CopyItem& item : order.items) {
    const auto& [region, footprint] = placements[item.request_index];
    const size_t planes = region->geometry.plane_count() / layers;
    const Extent part = layers == 1
                            ? Extent{Bytes(0), item.size}
                            : region->geometry.PartOfPlanes(layer * planes, (layer + 1) * planes,
                                                            footprint.blocks.size());
    const std::vector<gpu::Memory>& buffers = region->device_buffers;
    region->geometry.ForEachCopy(
        footprint, item.extents, part, [&](const Range& range, Bytes in_tier) {
          const gpu::Address in_region = buffers[range.buffer].address + range.offset.count();
          if (order.direction == Direction::kFromWorker) {
            list.ToArena(in_tier, in_region, range.size);
          } else if (item.tier == Tier::kGpu) {
            list.WithinDevice(in_region, pool + in_tier.count(), range.size);
          } else {
            list.FromArena(in_region, in_tier, range.size);
          }
        });
  }
}

void LogPinning(const absl::Status& status) {
  if (status.ok()) return Log(Level::kInfo, "all of the RAM tier is pinned for the GPUs now");
  Log(Level::kWarning,
      "cannot pin the RAM tier, so GPU copies are slow; trying again later: {}; check the limit on "
      "locked memory",
      Message(status));
}

absl::Status KeptOffGpus() { return absl::FailedPreconditionError("it runs with --gpu-copy host"); }

absl::StatusOr<std::vector<const gpu::Device*>> PoolDevices(const GpuConfig& config) {
  std::vector<const gpu::Device*> devices;
  if (config.pool == Bytes(0)) return devices;
  if (config.copy == GpuCopy::kHost) return KeptOffGpus();
  if (config.pool_devices.empty()) {
    KVTIER_ASSIGN_OR_RETURN(devices, gpu::Device::All());
  }
  for (const std::string& uuid : config.pool_devices) {
    KVTIER_ASSIGN_OR_RETURN(const gpu::Device* device, gpu::Device::Find(uuid));
    if (std::ranges::find(devices, device) == devices.end()) devices.push_back(device);
  }
  if (devices.size() > kMaxGpuPools)
    return Invalid("at most {} GPUs can have a pool; name them with --gpu-device", kMaxGpuPools);
  for (const gpu::Device* device : devices) KVTIER_RETURN_IF_ERROR(device->CheckIsShared());
  return devices;
}

absl::Status NoPools(const GpuConfig& config, const absl::Status& cause) {
  if (cause.ok()) return cause;
  return Error(cause.code(), "--gpu {} cannot be had: {}; without --gpu, RAM and SSD still serve",
               FormatSize(config.pool), Message(cause));
}

}  // namespace

absl::Status Gpus::Check(const GpuConfig& config) {
  return NoPools(config, PoolDevices(config).status());
}

absl::Status Gpus::OpenPools() {
  const auto devices = PoolDevices(config_);
  absl::Status status = devices.status();
  for (size_t i = 0; status.ok() && i < devices->size(); ++i) status = OpenPool(*(*devices)[i]);
  return NoPools(config_, status);
}

absl::Status Gpus::OpenPool(const gpu::Device& device) {
  KVTIER_ASSIGN_OR_RETURN(GpuPort * port, PortOf(device));
  KVTIER_ASSIGN_OR_RETURN(port->pool, config_.share_pool
                                          ? gpu::AllocateShareable(device, pool_size())
                                          : gpu::Memory::Allocate(device, pool_size()));
  if (config_.share_pool) {
    KVTIER_ASSIGN_OR_RETURN(port->shared_pool,
                            gpu::ExportChunk(device, {port->pool.address, port->pool.size}));
  }
  port->pool_id = pools_.size();
  pools_.push_back(port);
  return absl::OkStatus();
}

const GpuPort* Gpus::FindPort(std::string_view uuid) const {
  const Lock lock(mutex_);
  for (const auto& [device, port] : ports_) {
    if (device->uuid() == uuid) return port.get();
  }
  return nullptr;
}

Bytes Gpus::smallest_direct_piece() const {
  if (config_.copy == GpuCopy::kStaged) return Bytes(UINT64_MAX);
  return config_.copy == GpuCopy::kAuto ? gpu::kSmallestPieceForDma : Bytes(1);
}

absl::StatusOr<GpuPort*> Gpus::PortOf(std::string_view uuid) {
  // Asked first, so that with --gpu-copy host the driver is not even loaded.
  const absl::Status usable = config_.copy == GpuCopy::kHost ? KeptOffGpus() : Health();
  const absl::StatusOr<const gpu::Device*> device = usable.ok() ? gpu::Device::Find(uuid) : usable;
  absl::StatusOr<GpuPort*> port = device.ok() ? PortOf(**device) : device.status();
  if (!port.ok())
    return Error(Code::kFailedPrecondition, "the daemon cannot use device memory: {}",
                 Message(port.status()));
  return port;
}

absl::StatusOr<GpuPort*> Gpus::PortOf(const gpu::Device& device) {
  const Lock opening(opening_);
  if (const auto open = ports_.find(&device); open != ports_.end()) return open->second.get();
  KVTIER_RETURN_IF_ERROR(device.CheckIsShared());
  std::unique_ptr<GpuPort> port(new GpuPort{device, arena_.IndexOf(device.NumaNodeId())});
  KVTIER_ASSIGN_OR_RETURN(port->idle, gpu::Stream::Create(device));
  if (config_.copy == GpuCopy::kKernel) {
    KVTIER_ASSIGN_OR_RETURN(port->kernel, gpu::CopyKernel::Load(device));
  }
  std::vector<gpu::Stream> streams(3);
  for (gpu::Stream& stream : streams) {
    KVTIER_ASSIGN_OR_RETURN(stream, gpu::Stream::Create(device));
  }
  Log(Level::kInfo, "using {} ({})", device.name(), device.uuid());

  const Lock lock(mutex_);
  if (!pinned_)
    pinned_ = std::make_unique<gpu::PinnedArena>(
        device, std::span(arena_.at(Bytes(0)), arena_.size().count()), LogPinning);
  for (auto* lane : {&port->loads, &port->publishes, &port->promotions}) {
    lane->emplace(device, std::move(streams.back()), *pinned_, port->kernel.get());
    streams.pop_back();
  }
  return (ports_[&device] = std::move(port)).get();
}

void Gpus::CheckContext(const GpuPort& port) {
  const gpu::Device::Scope scope(port.device);
  const absl::Status status = KVTIER_CUDA(StreamQuery, port.idle.handle);
  const Lock lock(mutex_);
  if (status.ok() || !sticky_error_.ok()) return;
  sticky_error_ = Error(Code::kUnavailable, "{} is unusable until the daemon restarts: {}",
                        port.device.uuid(), Message(status));
  WriteLog(Level::kError, Message(sticky_error_));
}

absl::Status Gpus::Health() const {
  const Lock lock(mutex_);
  return sticky_error_;
}

void Gpus::Copy(const std::vector<Placement>& placements, CopySegments order, Layers layers,
                const std::atomic<bool>& abandoned, Done done) {
  GpuPort& port = *placements.front().region->port;
  const bool loading = order.direction == Direction::kToWorker;
  Charge charge{order.flow};
  for (const CopyItem& item : order.items) charge.size += item.size;
  gpu::CopyJob job{layers.count,
                   [&placements, order = std::move(order), pool = port.pool.address,
                    stages = layers.count](size_t stage, gpu::CopyList& list) {
                     PlanCopies(placements, order, pool, stage, stages, list);
                   },
                   std::move(layers.queued), std::move(layers.completed)};
  job.abandoned = &abandoned;
  job.charge = charge;
  Submit(port, loading ? *port.loads : *port.publishes, std::move(job),
         loading ? Phase::kImport : Phase::kExport, std::move(done));
}

void Gpus::Promote(PromoteSegment order, Done done) {
  GpuPort& port = *pools_[order.pool];
  gpu::CopyJob job;
  job.plan = [order = std::move(order), pool = port.pool.address](size_t, gpu::CopyList& list) {
    ExtentCursor in_pool(order.gpu);
    ExtentCursor(order.ram).Consume(order.size, [&](Extent in_arena) {
      in_pool.Consume(in_arena.size, [&](Extent piece) {
        list.FromArena(pool + piece.offset.count(), in_arena.offset, piece.size);
        in_arena.offset += piece.size;
      });
    });
  };
  Submit(port, *port.promotions, std::move(job), Phase::kWrite, std::move(done));
}

void Gpus::Submit(GpuPort& port, gpu::CopyLane& lane, gpu::CopyJob job, Phase phase, Done done) {
  job.done = [this, &port, phase, ordered = Clock::now(), done = std::move(done)](
                 const absl::Status& status, Duration busy) mutable {
    if (!absl::IsCancelled(status)) {
      if (!status.ok()) CheckContext(port);
      const Lock lock(mutex_);
      latest_status_[&port] = status;
    }
    Timings timings;
    timings.Add(phase, busy);
    timings.Add(Phase::kQueue, Clock::now() - ordered - busy);
    done(status, timings);
  };
  lane.Submit(std::move(job));
}

GpuSnapshot Gpus::TakeSnapshot() const {
  GpuSnapshot snapshot;
  std::vector<const gpu::Device*> devices;
  {
    const Lock lock(mutex_);
    if (pinned_) snapshot.pinned = pinned_->pinned();
    for (const auto& [device, port] : ports_) {
      const auto latest = latest_status_.find(port.get());
      devices.push_back(device);
      snapshot.devices.push_back(
          {device->uuid(), device->name(), port->pool_id.has_value(),
           port->kernel ? kMaxSegmentBytes : Bytes(0),
           latest == latest_status_.end() ? absl::OkStatus() : latest->second});
    }
  }
  // Outside the lock, which every copy's completion takes: the driver can be slow to answer.
  for (size_t i = 0; i < devices.size(); ++i)
    snapshot.devices[i].utilization = gpu::UtilizationOf(*devices[i]);
  return snapshot;
}

}  // namespace kvtier::daemon
