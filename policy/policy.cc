#include "policy/policy.h"

#include "base/errors.h"
#include "base/text.h"
#include "policy/lru_policy.h"

namespace kvtier {

absl::StatusOr<std::unique_ptr<Policy>> MakePolicy(std::string_view name) {
  if (name == "lru") return std::make_unique<LruPolicy>();
  return Invalid("{} is not a policy; the choice is lru", Quoted(name));
}

}  // namespace kvtier
