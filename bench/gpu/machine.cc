#include <gnu/libc-version.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/errors.h"
#include "base/size_text.h"
#include "bench/gpu/checks.h"

namespace kvtier::bench {
namespace {

// CU_DEVICE_ATTRIBUTE_*
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;
constexpr int kUsesHostPointers = 91;
constexpr int kSharesByFd = 103;

std::string Describe(const gpu::Device& device) {
  const auto attribute = [&](int number) {
    int handle = 0;
    int value = -1;
    gpu::cuda::api().DeviceGet(&handle, device.ordinal());
    gpu::cuda::api().DeviceGetAttribute(&value, number, handle);
    return value;
  };
  const int mode = attribute(gpu::cuda::kDeviceComputeMode);
  return fmt::format("{}, sm_{}{}, compute mode {}; shares by fd: {}; takes host pointers: {}",
                     device.name(), attribute(kCapabilityMajor), attribute(kCapabilityMinor),
                     mode == gpu::cuda::kComputeModeShared ? "default"
                     : mode == 3                           ? "exclusive-process"
                                                           : "prohibited",
                     attribute(kSharesByFd) == 1 ? "yes" : "no",
                     attribute(kUsesHostPointers) == 1 ? "yes" : "no");
}

}  // namespace

PartResult DescribeMachine() {
  utsname system{};
  uname(&system);
  PartResult result;
  result.facts = {{"kvtier", KVTIER_VERSION},
                  {"system", fmt::format("{} {} {}, glibc {}, run {} root", system.sysname,
                                         system.release, system.machine, gnu_get_libc_version(),
                                         geteuid() == 0 ? "as" : "without")},
                  {"host", fmt::format("{} CPUs ({}), {} of RAM", sysconf(_SC_NPROCESSORS_ONLN),
                                       ProcField("/proc/cpuinfo", "model name"),
                                       FormatSize(InstalledMemory()))}};
  const absl::StatusOr<std::vector<const gpu::Device*>> devices = gpu::Device::All();
  if (!devices.ok()) {
    result.verdict = Verdict::kNotRun;
    result.detail = Message(devices.status());
    return result;
  }
  int version = 0;
  gpu::cuda::api().DriverGetVersion(&version);
  result.facts.emplace_back(
      "driver", fmt::format("CUDA {}.{}; kernel module: {}", version / 1000, version % 1000 / 10,
                            ProcField("/proc/driver/nvidia/version", "NVRM version")));
  for (const gpu::Device* device : *devices)
    result.facts.emplace_back(fmt::format("GPU {}", device->ordinal()), Describe(*device));
  result.verdict = Verdict::kPassed;
  return result;
}

}  // namespace kvtier::bench
