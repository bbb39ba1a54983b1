#pragma once

#include <sys/types.h>

#include <filesystem>

#include "kvtier/units.h"

namespace kvtier {

// How many reads a store keeps in flight, and likewise how many writes. Small segments reach the
// limit on calls first, and large ones the limit on bytes.
struct QueueDepth {
  bool operator==(const QueueDepth&) const = default;

  size_t calls = 32;
  Bytes bytes = MiB(32);
};

// Follows partitions, RAID and device-mapper down to the drives. The calls are as many as the
// drives' queues hold, up to half of kIoDepth, and the bytes are the default for each drive. A
// file system without a block device of its own gets the defaults.
QueueDepth QueueDepthOf(dev_t file_system, const std::filesystem::path& sysfs = "/sys");

}  // namespace kvtier
