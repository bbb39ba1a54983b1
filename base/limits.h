// Stated limits of the protocol. docs/reference/protocol.md lists them.
#pragma once

#include <chrono>
#include <cstddef>

#include "kvtier/units.h"

namespace kvtier {

// Twice a million-token prompt in 16-token segments.
inline constexpr size_t kMaxKeysPerCall = 131072;
inline constexpr Bytes kMaxMessageBytes = MiB(32);
inline constexpr Bytes kMaxSegmentBytes = GiB(1);
inline constexpr Bytes kInlineChunkBytes = MiB(1);

inline constexpr size_t kMaxNameBytes = 256;
inline constexpr size_t kMaxDescriptorBytes = 65536;
inline constexpr size_t kMaxGroups = 32;
inline constexpr size_t kMaxShards = 256;
inline constexpr Tokens kMaxTokensPerSegment{1 << 20};
inline constexpr size_t kMaxNamespaces = 4096;
inline constexpr size_t kMaxConfiguredTenants = 256;
inline constexpr uint32_t kMaxTenantWeight = 1000;
inline constexpr size_t kMaxNoteBytes = 16384;
inline constexpr size_t kMaxGpuPools = 16;
inline constexpr size_t kDefaultMaxSegments = 1 << 22;

inline constexpr size_t kMaxWorkers = 1024;
inline constexpr size_t kMaxNamespacesPerWorker = 1024;
inline constexpr size_t kMaxWatchesPerWorker = 16;
inline constexpr size_t kMaxRegionsPerWorker = 256;
inline constexpr size_t kMaxBuffersPerRegion = 512;
// 160 GiB in PyTorch's expandable segments of 20 MiB.
inline constexpr size_t kMaxDescriptorsPerRegion = 8192;
inline constexpr size_t kMaxReasonBytes = 1024;
inline constexpr size_t kMaxPlanes = 4096;
inline constexpr size_t kMaxRepeats = 4;
inline constexpr size_t kMaxLeasesPerWorker = 4096;
inline constexpr size_t kMaxTransfersPerWorker = 1024;
// The total size of a worker's running loads and publishes: three million tokens of a 70B model.
inline constexpr Bytes kMaxQueuedBytesPerWorker = GiB(1024);

inline constexpr std::chrono::hours kMaxReportedTime{1};
inline constexpr Tokens kMaxReportedTokens{100'000'000};
inline constexpr size_t kMaxDecodeEventsPerReport = 65536;

inline constexpr std::chrono::seconds kDefaultLeaseTime{30};
inline constexpr std::chrono::seconds kMaxLeaseTime{600};
inline constexpr std::chrono::seconds kMaxHoldTime{60};

}  // namespace kvtier
