// Runs the device tests on whichever libcuda.so.1 the loader finds: a real driver, or the test
// device. With neither it reports them as skipped.
#define CATCH_CONFIG_RUNNER
#include <catch2/catch.hpp>

#include "base/errors.h"
#include "bench/harness/temp_dir.h"
#include "gpu/device.h"

int main(int argc, char** argv) {
  using namespace kvtier;
  constexpr int kSkipped = 77;
  const bench::TempDir dir = bench::TempDir::Create().value();
  setenv("TEST_DEVICE_DIR", dir.path().c_str(), /*replace=*/0);
  const auto devices = gpu::Device::All();
  if (!devices.ok()) {
    fmt::print("Skipped: {}\n", Message(devices.status()));
    return kSkipped;
  }
  fmt::print("{} of {}\n", devices->size(), devices->front()->name());
  return Catch::Session().run(argc, argv) == 0 ? 0 : 1;
}
