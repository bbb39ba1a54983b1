#include "daemon/transfer/gpus.h"

#include "base/errors.h"
#include "base/limits.h"
#include "base/size_text.h"
#include "gpu/calibration.h"
#include "gpu/utilization.h"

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

}  // namespace

absl::Status Gpus::OpenPool() {
  if (config_.pool == Bytes(0)) return absl::OkStatus();
  absl::Status status = [&]() -> absl::Status {
    KVTIER_ASSIGN_OR_RETURN(const std::vector<const gpu::Device*> devices, gpu::Device::All());
    KVTIER_ASSIGN_OR_RETURN(
        const gpu::Device* device,
        config_.pool_device.empty() ? devices.front() : gpu::Device::Find(config_.pool_device));
    KVTIER_ASSIGN_OR_RETURN(pool_port_, PortOf(*device));
    KVTIER_ASSIGN_OR_RETURN(pool_,
                            gpu::Memory::Allocate(*device, RoundDown(config_.pool, kPageSize)));
    if (!config_.share_pool) return absl::OkStatus();
    KVTIER_ASSIGN_OR_RETURN(std::string handle, gpu::IpcHandleOf(*device, pool_.address));
    shared_pool_ = {device->uuid(), std::move(handle), pool_.size};
    return absl::OkStatus();
  }();
  if (status.ok()) return status;
  return Error(status.code(), "--gpu {} cannot be had: {}; without --gpu, RAM and SSD still serve",
               FormatSize(config_.pool), Message(status));
}

absl::StatusOr<GpuPort*> Gpus::PortOf(std::string_view uuid) {
  const absl::StatusOr<const gpu::Device*> device = gpu::Device::Find(uuid);
  absl::StatusOr<GpuPort*> port = device.ok() ? PortOf(**device) : device.status();
  if (!port.ok())
    return Error(Code::kFailedPrecondition, "the daemon cannot use device memory: {}",
                 Message(port.status()));
  return port;
}

absl::StatusOr<GpuPort*> Gpus::PortOf(const gpu::Device& device) {
  const Lock opening(opening_);
  if (const auto open = ports_.find(&device); open != ports_.end()) return open->second.get();
  std::unique_ptr<GpuPort> port(new GpuPort{device});
  KVTIER_RETURN_IF_ERROR(ChooseEngines(*port));
  std::vector<gpu::Stream> streams(3);
  for (gpu::Stream& stream : streams) {
    KVTIER_ASSIGN_OR_RETURN(stream, gpu::Stream::Create(device));
  }
  Log(Level::kInfo, "using {} ({})", device.name(), device.uuid());

  const Lock lock(mutex_);
  if (!pinned_)
    pinned_ = std::make_unique<gpu::PinnedArena>(
        device, std::span(arena_.at(Bytes(0)), arena_.size().count()));
  for (auto* lane : {&port->loads, &port->publishes, &port->promotions}) {
    lane->emplace(device, std::move(streams.back()), *pinned_,
                  gpu::CopyLane::Engines{port->kernel.get(), port->largest_piece_for_kernel});
    streams.pop_back();
  }
  return (ports_[&device] = std::move(port)).get();
}

absl::Status Gpus::ChooseEngines(GpuPort& port) const {
  if (config_.copy == GpuCopy::kDma) return absl::OkStatus();
  auto kernel = gpu::CopyKernel::Load(port.device);
  if (!kernel.ok()) return Within("--gpu-copy needs the copy kernel", kernel.status());
  port.kernel = *std::move(kernel);
  port.largest_piece_for_kernel = kMaxSegmentBytes;
  if (config_.copy == GpuCopy::kKernel) return absl::OkStatus();
  KVTIER_ASSIGN_OR_RETURN(const std::vector<gpu::EngineTimes> times,
                          gpu::TimeEngines(port.device, *port.kernel));
  for (const gpu::EngineTimes& sample : times) {
    Log(Level::kInfo, "pieces of {}: {:.3f} ms by DMA, {:.3f} ms by kernel",
        FormatSize(sample.piece), Seconds(sample.dma) * 1e3, Seconds(sample.kernel) * 1e3);
  }
  port.largest_piece_for_kernel = gpu::LargestPieceForKernel(times);
  return absl::OkStatus();
}

Site Gpus::SiteOf(const GpuPort* port) const {
  if (port == nullptr) return Site::kHost;
  return port == pool_port_ ? Site::kDeviceWithPool : Site::kDevice;
}

void Gpus::Copy(const std::vector<Placement>& placements, CopySegments order, LayerSignals layers,
                const std::atomic<bool>& abandoned, Done done) {
  GpuPort& port = *placements.front().region->port;
  const bool loading = order.direction == Direction::kToWorker;
  const size_t stages = std::max<size_t>(layers.events.size(), 1);
  gpu::CopyJob job{std::move(layers.events),
                   [&placements, order = std::move(order), pool = pool_.address, stages](
                       size_t stage, gpu::CopyList& list) {
                     PlanCopies(placements, order, pool, stage, stages, list);
                   },
                   std::move(layers.recorded), std::move(layers.completed)};
  job.abandoned = &abandoned;
  Submit(port, loading ? *port.loads : *port.publishes, std::move(job),
         loading ? Phase::kImport : Phase::kExport, std::move(done));
}

void Gpus::Promote(PromoteSegment order, Done done) {
  gpu::CopyJob job;
  job.plan = [order = std::move(order), pool = pool_.address](size_t, gpu::CopyList& list) {
    ExtentCursor in_pool(order.gpu);
    ExtentCursor(order.ram).Consume(order.size, [&](Extent in_arena) {
      in_pool.Consume(in_arena.size, [&](Extent piece) {
        list.FromArena(pool + piece.offset.count(), in_arena.offset, piece.size);
        in_arena.offset += piece.size;
      });
    });
  };
  Submit(*pool_port_, *pool_port_->promotions, std::move(job), Phase::kWrite, std::move(done));
}

void Gpus::Submit(GpuPort& port, gpu::CopyLane& lane, gpu::CopyJob job, Phase phase, Done done) {
  job.done = [this, &port, phase, ordered = Clock::now(), done = std::move(done)](
                 const absl::Status& status, Duration busy) mutable {
    if (!absl::IsCancelled(status)) {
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
          {device->uuid(), device->name(), port.get() == pool_port_, port->largest_piece_for_kernel,
           latest == latest_status_.end() ? absl::OkStatus() : latest->second});
    }
  }
  // Outside the lock, which every copy's completion takes: the driver can be slow to answer.
  for (size_t i = 0; i < devices.size(); ++i)
    snapshot.devices[i].utilization = gpu::UtilizationOf(*devices[i]);
  return snapshot;
}

}  // namespace kvtier::daemon
