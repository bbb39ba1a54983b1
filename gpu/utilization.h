#pragma once

#include <optional>

#include "gpu/device.h"

namespace kvtier::gpu {

// The share of the driver's latest sample period in which any process ran a kernel on the device.
// Nothing where NVIDIA's management library is missing or has no figure, as under MIG.
std::optional<double> UtilizationOf(const Device& device);

}  // namespace kvtier::gpu
