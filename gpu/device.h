#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gpu/cuda_api.h"

namespace kvtier::gpu {

// One GPU that this process can see. Device objects live as long as the process. Processes name a
// GPU to each other by its UUID, because ordinals depend on CUDA_VISIBLE_DEVICES.
class Device {
 public:
  // Every visible GPU, in order of ordinal. Having none is an error.
  static absl::StatusOr<std::vector<const Device*>> All();
  // `uuid` is as nvidia-smi -L prints it.
  static absl::StatusOr<const Device*> Find(std::string_view uuid);

  // Makes the device's primary context, the one that frameworks use, current on this thread. It
  // also relaxes the thread's capture mode: otherwise a call such as cuEventQuery would spoil a
  // CUDA graph that one of the engine's threads is capturing.
  class [[nodiscard]] Scope {
   public:
    explicit Scope(const Device& device);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

    // Entering can fail: the first Scope creates the context, which needs device memory.
    const absl::Status& status() const { return status_; }

   private:
    absl::Status status_;
    int capture_mode_ = cuda::kCaptureRelaxed;
  };

  // Fails if the device's compute mode keeps processes from sharing it. Creates no context.
  absl::Status CheckIsShared() const;

  // The id of the NUMA node that is nearest to the device, if the driver knows.
  std::optional<int> NumaNodeId() const;

  int ordinal() const { return ordinal_; }
  const std::string& uuid() const { return uuid_; }
  const std::string& name() const { return name_; }

 private:
  static absl::StatusOr<std::vector<const Device*>> Enumerate();
  absl::StatusOr<cuda::Context> PrimaryContext() const;

  int ordinal_ = 0;
  int handle_ = 0;
  std::string uuid_;
  std::string name_;
  mutable std::mutex mutex_;
  mutable cuda::Context context_ = nullptr;
};

}  // namespace kvtier::gpu

// Enters the device's context for the rest of the block, or returns the error.
#define KVTIER_USE_DEVICE(device)                           \
  const ::kvtier::gpu::Device::Scope device_scope_(device); \
  KVTIER_RETURN_IF_ERROR(device_scope_.status())
