#include "base/errors.h"

#include <cstdio>
#include <cstdlib>

namespace kvtier {

absl::Status Within(std::string_view where, const absl::Status& status) {
  return status.ok() ? status : Error(status.code(), "{}: {}", where, Message(status));
}

void InvariantFailed(const char* condition, const char* file, int line) {
  fmt::print(stderr, "{}:{}: invariant failed: {}\n", file, line, condition);
  std::abort();
}

}  // namespace kvtier
