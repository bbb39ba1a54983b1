// The baseline for the RAM tier: a copy with no daemon, no calls and no bookkeeping.
#pragma once

#include <span>
#include <vector>

#include "storage/copy/host_copy.h"

namespace kvtier::bench {

struct PlainPiece {
  std::byte* to;
  const std::byte* from;
  Bytes size;
};

// Copies on as many threads as the daemon uses.
void CopyPlainly(std::span<const PlainPiece> pieces, const CopyRoutine& routine);

// Tries each routine that this CPU can run, memcpy among them, on these very pieces.
const CopyRoutine& FastestRoutineFor(std::span<const PlainPiece> pieces);

}  // namespace kvtier::bench
