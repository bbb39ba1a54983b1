#pragma once

#include <cstddef>

#include "kvtier/units.h"

namespace kvtier {

// Allocates the pages of a writable Mapping as huge pages where the kernel allows, which makes
// copies and direct I/O cheaper. `start` is a multiple of 2 MiB into the mapping. No byte changes,
// so transfers may run meanwhile. Returns false if the kernel has no memory to give now; the pages
// are then allocated on first use.
bool PopulateWithHugePages(std::byte* start, Bytes size);

}  // namespace kvtier
