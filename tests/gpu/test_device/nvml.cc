// A stand-in for libnvidia-ml.so.1, whose GPUs are always 42% busy.
#include <string_view>

extern "C" {

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetHandleByUUID(const char* uuid, void** /*device*/) {
  return std::string_view(uuid).starts_with("GPU-") ? 0 : 6;
}

int nvmlDeviceGetUtilizationRates(void* /*device*/, unsigned* gpu_and_memory) {
  gpu_and_memory[0] = 42;
  gpu_and_memory[1] = 7;
  return 0;
}
}
