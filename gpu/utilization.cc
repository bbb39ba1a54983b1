#include "gpu/utilization.h"

#include <dlfcn.h>

namespace kvtier::gpu {
namespace {

struct Percentages {
  unsigned gpu = 0;
  unsigned memory = 0;
};

// Each returns zero on success.
struct Nvml {
  int (*find)(const char* uuid, void** device) = nullptr;
  int (*read)(void* device, Percentages* percentages) = nullptr;
};

Nvml LoadNvml() {
  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return {};
  const auto init = reinterpret_cast<int (*)()>(dlsym(library, "nvmlInit_v2"));
  if (init == nullptr || init() != 0) return {};
  return {reinterpret_cast<decltype(Nvml::find)>(dlsym(library, "nvmlDeviceGetHandleByUUID")),
          reinterpret_cast<decltype(Nvml::read)>(dlsym(library, "nvmlDeviceGetUtilizationRates"))};
}

}  // namespace

std::optional<double> UtilizationOf(const Device& device) {
  static const Nvml nvml = LoadNvml();
  void* handle = nullptr;
  Percentages percentages;
  if (nvml.find == nullptr || nvml.read == nullptr ||
      nvml.find(device.uuid().c_str(), &handle) != 0 || nvml.read(handle, &percentages) != 0)
    return std::nullopt;
  return percentages.gpu / 100.0;
}

}  // namespace kvtier::gpu
