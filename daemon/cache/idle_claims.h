// A claim is a lease or a hold. Claims keep RAM from everyone else, and a worker that is stopped
// keeps its claims until they expire. So when a transfer finds nothing to evict, other workers'
// idle claims are ended, oldest first, until they keep half of RAM at most. An idle publish that
// has staged segments always ends, because the starved transfer would otherwise wait for it.
//
// Among several tenants, only the claims of the tenants that owe the room are ended, until they
// keep half of what their tenant holds.
#pragma once

#include <algorithm>
#include <variant>
#include <vector>

#include "daemon/cache/tenants.h"
#include "daemon/cache/types.h"

namespace kvtier::daemon {

inline constexpr std::chrono::seconds kIdleClaimTime{2};

struct IdleClaim {
  const Tenant* tenant = nullptr;
  Time since;
  std::variant<LeaseId, TransferId> id;
  Bytes ram;
  bool is_awaited = false;
};

inline std::vector<IdleClaim> ClaimsToEnd(std::vector<IdleClaim> claims, Bytes ram) {
  std::erase_if(claims, [](const IdleClaim& claim) { return claim.ram == Bytes(0); });
  std::ranges::sort(claims, {}, [](const IdleClaim& claim) {
    return std::tuple(!claim.is_awaited, claim.since, claim.id);
  });
  for (Bytes kept;
       !claims.empty() && !claims.back().is_awaited && (kept += claims.back().ram) <= ram / 2;)
    claims.pop_back();
  return claims;
}

}  // namespace kvtier::daemon
