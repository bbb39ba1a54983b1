#pragma once

#include <cstddef>

#include "kvtier/units.h"

namespace kvtier {

// Allocates the pages of a writable Mapping from `start`, a multiple of 2 MiB into it, as huge
// pages where the kernel allows. Those make copies and direct I/O cheaper. It changes no byte, so
// it is safe beside running transfers. False if the kernel has no memory to give now; pages are
// then allocated on first use.
bool PopulateWithHugePages(std::byte* start, Bytes size);

}  // namespace kvtier
