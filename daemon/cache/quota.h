// What an operator grants one tenant.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "kvtier/units.h"

namespace kvtier::daemon {

struct TierQuota {
  bool operator==(const TierQuota&) const = default;

  Bytes reserve;  // No other tenant can evict the tenant below this.
  std::optional<Bytes> limit;
};

struct Quota {
  bool operator==(const Quota&) const = default;

  uint32_t weight = 1;  // Its part of what the reserves leave, and of the disk's and copies' time.
  TierQuota ram;
  TierQuota ssd;
};

using Quotas = std::map<std::string, Quota>;  // By tenant.

using QuotaChanges = std::map<std::string, std::optional<Quota>>;  // No value removes the quota.

Quotas WithChanges(Quotas quotas, const QuotaChanges& changes);

// How metrics name the tenant of workers that name none, and all that are not configured.
inline constexpr std::string_view kDefaultTenantLabel = "(default)";
inline constexpr std::string_view kOtherLabel = "(other)";

// Fails unless all of the quotas can hold at once in tiers of these sizes.
absl::Status CheckQuotas(const Quotas& quotas, Bytes ram, Bytes ssd);

}  // namespace kvtier::daemon
