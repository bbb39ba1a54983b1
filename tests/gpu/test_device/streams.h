#pragma once

#include <functional>
#include <random>

#include "tests/gpu/test_device/state.h"

namespace kvtier::gpu::test_device {

using Work = std::function<void(Moment queued)>;

// `work` runs on the stream's thread, unless the process has faulted by then.
Result Enqueue(cuda::Stream handle, Work work);

// Null, CU_STREAM_LEGACY or CU_STREAM_PER_THREAD, which are all one stream here.
inline bool IsDefault(cuda::Stream handle) { return reinterpret_cast<uintptr_t>(handle) <= 2; }

std::minstd_rand& Random();

}  // namespace kvtier::gpu::test_device
