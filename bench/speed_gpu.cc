// The GPU half of `speed`, on Llama-3.1-8B's paged cache.
#include <algorithm>
#include <cstring>
#include <future>
#include <thread>

#include "base/errors.h"
#include "bench/device_bytes.h"
#include "bench/payload.h"
#include "bench/speed.h"
#include "bench/speed_worker.h"
#include "bench/statistics.h"
#include "gpu/copy_engines.h"

namespace kvtier::bench {
namespace {

constexpr uint32_t kLayers = 32;
// K or V of one layer for a block of 16 tokens: 8 heads of 128 values of 2 bytes each.
constexpr Bytes kPage = KiB(32);
constexpr Bytes kBlock = kPage * 2 * kLayers;
constexpr size_t kBlocksPerSegment = 16;
constexpr Bytes kSegment = kBlock * kBlocksPerSegment;

// Stands in for decoding, which is bound by memory: for each layer, a kernel that fills the GPU and
// streams a share of the "weights"; then a wait for the step's result.
class Decoder {
 public:
  static absl::StatusOr<Decoder> Create(const gpu::Device& device, Bytes weights, size_t steps) {
    Decoder decoder(device, steps);
    KVTIER_ASSIGN_OR_RETURN(decoder.kernel_, gpu::CopyKernel::Load(device));
    KVTIER_ASSIGN_OR_RETURN(decoder.memory_, gpu::Memory::Allocate(device, weights * 2));
    KVTIER_ASSIGN_OR_RETURN(decoder.stream_, gpu::Stream::Create(device));
    return decoder;
  }

  absl::StatusOr<Sample> P99OfSteps() const {
    std::vector<double> seconds;
    for (size_t step = 0; step < steps_; ++step) {
      const Time start = Clock::now();
      KVTIER_RETURN_IF_ERROR(Step());
      seconds.push_back(Seconds(Clock::now() - start));
    }
    return Sample{Quantile(std::move(seconds), 0.99)};
  }

 private:
  Decoder(const gpu::Device& device, size_t steps) : device_(device), steps_(steps) {}

  absl::Status Step() const {
    KVTIER_USE_DEVICE(device_);
    const uint64_t half = memory_.size.count() / 2;
    const uint64_t share = half / kLayers;
    const auto blocks = static_cast<unsigned>(std::max<uint64_t>(share / KiB(128).count(), 1));
    std::vector<gpu::Owner> in_use;
    absl::Status status;
    for (uint64_t at = 0; at < half && status.ok(); at += share) {
      const gpu::Piece piece{memory_.address + half + at, memory_.address + at, share};
      status = kernel_->Launch({&piece, 1}, stream_.handle, in_use, blocks);
    }
    status.Update(KVTIER_CUDA(StreamSynchronize, stream_.handle));
    return status;
  }

  const gpu::Device& device_;
  size_t steps_;
  std::unique_ptr<gpu::CopyKernel> kernel_;
  gpu::Memory memory_;
  gpu::Stream stream_;
};

// One allocation for each layer, as [K or V][block]; and a pinned buffer for the baselines.
class PagedCache {
 public:
  static absl::StatusOr<PagedCache> Create(const gpu::Device& device, Bytes size) {
    PagedCache cache(device);
    cache.layout.block_count = size / kBlock;
    KVTIER_ASSIGN_OR_RETURN(cache.pinned_, gpu::Memory::AllocatePinned(device, size));
    KVTIER_ASSIGN_OR_RETURN(cache.flat_, gpu::Memory::Allocate(device, size));
    for (uint32_t layer = 0; layer < kLayers; ++layer) {
      KVTIER_ASSIGN_OR_RETURN(const gpu::Memory memory,
                              gpu::Memory::Allocate(device, size / kLayers));
      cache.layers_.push_back(memory);
      cache.buffers.push_back(Buffer::Device(gpu::PointerTo(memory.address), memory.size));
      for (const Bytes offset : {Bytes(0), memory.size / 2})
        cache.layout.planes.push_back({layer, offset, kPage, kPage});
    }
    return cache;
  }

  // Every layer gets the payload of `name`.
  absl::Status Fill(std::string_view name) const {
    for (size_t layer = 0; layer < kLayers; ++layer) {
      FillPayload(name, layer, Scratch());
      KVTIER_RETURN_IF_ERROR(
          CopyAndWait(device_, layers_[layer].address, pinned_.address, layers_[layer].size));
    }
    return absl::OkStatus();
  }

  absl::Status Check(std::string_view name) const {
    for (size_t layer = 0; layer < kLayers; ++layer) {
      KVTIER_RETURN_IF_ERROR(
          CopyAndWait(device_, pinned_.address, layers_[layer].address, layers_[layer].size));
      if (!IsPayload(name, layer, Scratch()))
        return Error(Code::kDataLoss, "layer {} was not restored right", layer);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Sample> OneLargeCopy(bool to_device) const {
    return TimeIt(nullptr, [&] {
      return CopyAndWait(device_, to_device ? flat_.address : pinned_.address,
                         to_device ? pinned_.address : flat_.address, flat_.size);
    });
  }

  std::vector<Buffer> buffers;
  Layout layout;

 private:
  explicit PagedCache(const gpu::Device& device) : device_(device) {}
  std::span<std::byte> Scratch() const {
    return {gpu::PointerTo(pinned_.address), layers_.front().size.count()};
  }

  const gpu::Device& device_;
  gpu::Memory pinned_;
  gpu::Memory flat_;
  std::vector<gpu::Memory> layers_;
};

absl::StatusOr<Sample> CheckedRestore(SpeedWorker& worker, const PagedCache& cache, Tier tier,
                                      uint32_t layers = 0) {
  KVTIER_RETURN_IF_ERROR(cache.Fill("stale"));
  KVTIER_ASSIGN_OR_RETURN(const Sample sample, worker.Restore(tier, {.layers = layers}));
  KVTIER_RETURN_IF_ERROR(cache.Check("prefix"));
  return sample;
}

absl::StatusOr<Sample> DecodeDuringRestores(SpeedWorker& worker, const Decoder& decoder) {
  std::stop_source stop;
  auto restores = std::async(std::launch::async, [&] {
    absl::Status status;
    while (status.ok() && !stop.stop_requested()) status = worker.Restore(Tier::kRam).status();
    return status;
  });
  absl::StatusOr<Sample> p99 = decoder.P99OfSteps();
  stop.request_stop();
  KVTIER_RETURN_IF_ERROR(restores.get());
  return p99;
}

// Ratios of an engine other than the default get its name as a suffix.
absl::Status MeasureEngine(const std::string& engine, SpeedWorker& worker, const PagedCache& cache,
                           const Decoder* decoder, SpeedReport& report) {
  const std::string suffix = engine == "dma" ? "" : "_" + engine;
  const auto publish = [&] {
    worker.UseFreshKeys();
    return worker.Publish();
  };
  const auto upload = [&] { return cache.OneLargeCopy(/*to_device=*/true); };
  KVTIER_RETURN_IF_ERROR(worker.Restart(report.prefix * 2, {"--gpu-copy", engine}));
  KVTIER_RETURN_IF_ERROR(cache.Fill("prefix"));
  KVTIER_RETURN_IF_ERROR(report.Add("gpu_publish_vs_pinned_copy" + suffix, kSegment, publish,
                                    [&] { return cache.OneLargeCopy(/*to_device=*/false); }));
  KVTIER_RETURN_IF_ERROR(report.Add(
      "gpu_restore_vs_pinned_copy" + suffix, kSegment,
      [&] { return CheckedRestore(worker, cache, Tier::kRam); }, upload));
  KVTIER_RETURN_IF_ERROR(report.Add(
      "gpu_layered_vs_pinned_copy" + suffix, kSegment,
      [&] { return CheckedRestore(worker, cache, Tier::kRam, kLayers); }, upload));
  if (decoder != nullptr) {
    KVTIER_RETURN_IF_ERROR(report.Add(
        "neighbour_p99_idle_vs_busy" + suffix, kSegment,
        [&] { return DecodeDuringRestores(worker, *decoder); },
        [&] { return decoder->P99OfSteps(); }));
    report.comparisons.back().is_latency = true;
  }

  KVTIER_RETURN_IF_ERROR(
      worker.Restart(report.prefix * 2, {"--gpu-copy", engine, "--gpu", SizeFlag(report.prefix)}));
  KVTIER_RETURN_IF_ERROR(publish().status());
  KVTIER_RETURN_IF_ERROR(worker.Restore(Tier::kRam).status());
  const Time deadline = Clock::now() + std::chrono::seconds(30);
  while (!worker.Restore(Tier::kGpu).ok() && Clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  return report.Add(
      "gpu_tier_vs_pinned_copy" + suffix, kSegment,
      [&] { return CheckedRestore(worker, cache, Tier::kGpu); }, upload);
}

}  // namespace

absl::Status MeasureGpuSpeed(const std::string& runtime_dir, const SpeedOptions& options,
                             SpeedReport& report) {
  KVTIER_ASSIGN_OR_RETURN(const std::vector<const gpu::Device*> devices, gpu::Device::All());
  const gpu::Device& device = *devices.front();
  report.gpu = device.name();
  KVTIER_ASSIGN_OR_RETURN(const PagedCache cache, PagedCache::Create(device, report.prefix));
  SpeedWorker worker(runtime_dir, cache.buffers, cache.layout, kBlocksPerSegment);
  KVTIER_ASSIGN_OR_RETURN(const Decoder decoder,
                          Decoder::Create(device, options.weights, options.steps));
  for (const char* engine : {"dma", "kernel", "auto"})
    KVTIER_RETURN_IF_ERROR(MeasureEngine(engine, worker, cache, &decoder, report));
  return absl::OkStatus();
}

}  // namespace kvtier::bench
