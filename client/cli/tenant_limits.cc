#include "client/cli/tenant_limits.h"

#include <fmt/format.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/errors.h"
#include "base/limits.h"
#include "client/cli/listing.h"
#include "client/cli/names.h"
#include "client/cli/output.h"

namespace kvtier {
namespace {

absl::StatusOr<uint64_t> LimitBytes(std::string_view flag, const std::string& text) {
  if (absl::EqualsIgnoreCase(absl::StripAsciiWhitespace(text), "none")) return UINT64_MAX;
  const absl::StatusOr<Bytes> size = ParseSize(text);
  if (!size.ok()) return Invalid("{} takes a size or none: {}", flag, Message(size.status()));
  return size->count();
}

}  // namespace

TenantLimitFlags::TenantLimitFlags(Command& limits) : command_(limits) {
  limits.Option("--weight", weight_, 1, kMaxTenantWeight,
                "The tenant's share, relative to the other tenants' weights");
  limits.Option("--ram-reserve", ram_reserve_, "RAM that no other tenant can take from it");
  limits.Option("--ram-limit", ram_limit_, "The most RAM that it may use: a size, or none");
  limits.Option("--ssd-reserve", ssd_reserve_, "SSD space that no other tenant can take from it");
  limits.Option("--ssd-limit", ssd_limit_, "The most SSD space that it may use: a size, or none");
}

absl::Status TenantLimitFlags::Parse(const std::optional<std::string>& tenant) {
  for (const char* flag :
       {"--weight", "--ram-reserve", "--ram-limit", "--ssd-reserve", "--ssd-limit"}) {
    if (command_.given(flag) && !tenant) return Invalid("{} needs --tenant NAME", flag);
  }
  limits_.set_name(tenant.value_or(""));
  if (command_.given("--weight")) limits_.set_weight(static_cast<uint32_t>(weight_));
  if (command_.given("--ram-reserve")) limits_.set_ram_reserve_bytes(ram_reserve_.count());
  if (command_.given("--ssd-reserve")) limits_.set_ssd_reserve_bytes(ssd_reserve_.count());
  if (command_.given("--ram-limit")) {
    KVTIER_ASSIGN_OR_RETURN(const uint64_t bytes, LimitBytes("--ram-limit", ram_limit_));
    limits_.set_ram_limit_bytes(bytes);
  }
  if (command_.given("--ssd-limit")) {
    KVTIER_ASSIGN_OR_RETURN(const uint64_t bytes, LimitBytes("--ssd-limit", ssd_limit_));
    limits_.set_ssd_limit_bytes(bytes);
  }
  return absl::OkStatus();
}

std::string TenantLimitFlags::Danger(const v1::ListReply& list) const {
  const Listing listing = Summarize(list, {.tenant = limits_.name()});
  if (listing.tenants.empty()) return "";
  const v1::NamespaceRow& held = listing.tenants.front().sum;
  std::vector<std::string> excess;
  if (limits_.has_ram_limit_bytes() && held.ram_bytes() > limits_.ram_limit_bytes())
    excess.push_back(Size(held.ram_bytes() - limits_.ram_limit_bytes()) + " from RAM");
  if (limits_.has_ssd_limit_bytes() && held.ssd_bytes() > limits_.ssd_limit_bytes())
    excess.push_back(Size(held.ssd_bytes() - limits_.ssd_limit_bytes()) + " from the SSD");
  if (excess.empty()) return "";
  return fmt::format("evicts {}, of {}", fmt::join(excess, " and "), TenantPhrase(limits_.name()));
}

absl::Status TenantLimitFlags::Apply(const Admin& admin, bool json) const {
  v1::SetLimitsRequest request;
  *request.mutable_tenant() = limits_;
  KVTIER_ASSIGN_OR_RETURN(const v1::LimitsReply reply, admin.SetLimits(request));
  fmt::print("{}", json ? ToJson(reply.tenant()) + "\n" : TenantLimitsText(reply.tenant()));
  return absl::OkStatus();
}

}  // namespace kvtier
