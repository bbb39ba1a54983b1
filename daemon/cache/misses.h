#pragma once

#include "daemon/cache/hit_rules.h"
#include "daemon/cache/orders.h"

namespace kvtier::daemon {

// Why the position with this key cannot be served. It looks at nothing of any other tenant.
Miss ExplainMiss(CoreContext& context, const Namespace& space, std::string_view key,
                 const Reach& reach);

}  // namespace kvtier::daemon
