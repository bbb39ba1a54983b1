#pragma once

#include <string>

#include "policy/sizing/size_estimator.h"

namespace kvtier {

// One sentence for an operator: what would raise the hit rate most, or that nothing would.
std::string AdviceFor(const Sizing& sizing);

}  // namespace kvtier
