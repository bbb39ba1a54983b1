#include "daemon/cache/quota.h"

#include "base/errors.h"
#include "base/limits.h"
#include "base/size_text.h"
#include "base/text.h"
#include "storage/extent.h"

namespace kvtier::daemon {
namespace {

absl::Status CheckTier(const Quotas& quotas, TierQuota Quota::*tier, std::string_view setting,
                       Bytes size) {
  Bytes reserved;
  for (const auto& [name, quota] : quotas) {
    const auto& [reserve, limit] = quota.*tier;
    if (limit && reserve > *limit) {
      return Invalid("tenant {}: {}_reserve {} is more than its {}_limit {}", Quoted(name), setting,
                     FormatSize(reserve), setting, FormatSize(*limit));
    }
    if (reserve > size - reserved) {
      return Invalid(
          "tenant {}: {}_reserve {} and the {} of other reserves are more than the tier's {}; "
          "lower a reserve, or raise --{}",
          Quoted(name), setting, FormatSize(reserve), FormatSize(reserved), FormatSize(size),
          setting);
    }
    reserved += reserve;
  }
  return absl::OkStatus();
}

}  // namespace

Quotas WithChanges(Quotas quotas, const QuotaChanges& changes) {
  for (const auto& [name, quota] : changes) {
    quotas.erase(name);
    if (quota) quotas.emplace(name, *quota);
  }
  return quotas;
}

absl::Status CheckQuotas(const Quotas& quotas, Bytes ram, Bytes ssd) {
  if (quotas.size() > kMaxConfiguredTenants)
    return Invalid("{} tenants are configured; the limit is {}", quotas.size(),
                   kMaxConfiguredTenants);
  for (const auto& [name, quota] : quotas) {
    if (name.size() > kMaxNameBytes)
      return Invalid("a tenant's name has {} bytes; the limit for a configured tenant is {}",
                     name.size(), kMaxNameBytes);
    if (name == kDefaultTenantLabel || name == kOtherLabel)
      return Invalid("tenant {}: the metrics use that name; the default tenant's name is \"\"",
                     Quoted(name));
    if (quota.weight < 1 || quota.weight > kMaxTenantWeight)
      return Invalid("tenant {}: weight is {}; it must be 1 to {}", Quoted(name), quota.weight,
                     kMaxTenantWeight);
    if (quota.ram.limit && *quota.ram.limit < kPageSize) {
      return Invalid(
          "tenant {}: ram_limit {} would hold nothing, and all transfers pass through RAM; "
          "give a size, or none for no limit",
          Quoted(name), FormatSize(*quota.ram.limit));
    }
  }
  KVTIER_RETURN_IF_ERROR(CheckTier(quotas, &Quota::ram, "ram", ram));
  return CheckTier(quotas, &Quota::ssd, "ssd", ssd);
}

}  // namespace kvtier::daemon
