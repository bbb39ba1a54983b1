#pragma once

#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "daemon/cache/survey.h"
#include "kvtier/namespace.h"

namespace kvtier::daemon {

// One segment of a prompt.
struct SegmentPlace {
  uint32_t position = 0;
  uint32_t slot = 0;

  bool operator==(const SegmentPlace&) const = default;
};

// Says for each segment whether the store has it.
using AskStore =
    absl::FunctionRef<absl::StatusOr<std::vector<bool>>(std::span<const SegmentPlace>)>;

// The segments to fetch, by position, so that the local hit of length `hit` becomes the longest
// that the cache and the store have together. The engine has the first `have` positions.
//
// Where every group needs every segment, any prefix of the fetch is of use. The plan then has all
// that is missing, without a question to the store, and the fetch ends at its first miss.
absl::StatusOr<std::vector<SegmentPlace>> PlanFetch(const Shape& shape, const Survey& local,
                                                    uint32_t have, uint32_t hit, AskStore ask);

}  // namespace kvtier::daemon
