// Format 1 striped one store over all of its directories, and kept its index in the first. This
// turns such a store into one format 2 store for each directory, in place and without losing a
// segment. docs/reference/disk-format.md has the steps, and why a crash in any of them is safe.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "storage/ssd/ssd_config.h"

namespace kvtier {

bool IsStriped(const std::string& directory);

// Converts the store that `directory` is a part of, if that is still striped. All of its
// directories must be among those of `config`. It moves most of the stored bytes, so it can take
// minutes; `stop` is asked in between, and a later call goes on where this one ended. Thread-safe.
absl::Status Unstripe(const std::string& directory, const SsdConfig& config,
                      absl::FunctionRef<bool()> stop);

}  // namespace kvtier
