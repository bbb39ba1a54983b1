#include "policy/policy.h"

#include "policy/benefit_policy.h"
#include "policy/lru_policy.h"

namespace kvtier {

std::unique_ptr<Policy> MakePolicy(const PolicyConfig& config, size_t most_remembered,
                                   const Costs& costs) {
  if (config.kind == PolicyKind::kLru) return std::make_unique<LruPolicy>(costs);
  return std::make_unique<BenefitPolicy>(config, most_remembered, costs);
}

}  // namespace kvtier
