#include "daemon/config_tenants.h"

#include <grp.h>
#include <pwd.h>

#include "absl/strings/str_replace.h"
#include "base/errors.h"
#include "base/limits.h"
#include "base/size_text.h"
#include "base/text.h"

namespace kvtier::daemon {
namespace {

// A number counts as its digits, so that the messages are those of the flags.
absl::StatusOr<std::string> ScalarOf(const toml::node& node) {
  if (const auto* text = node.as_string()) return **text;
  if (const auto* number = node.as_integer()) return std::to_string(**number);
  return Invalid("the value must be a whole number or a string in quotes");
}

template <typename Entry, typename Id>
absl::StatusOr<Id> IdNamed(const std::string& name, std::string_view kind,
                           int (*look_up)(const char*, Entry*, char*, size_t, Entry**),
                           Id Entry::*id) {
  if (const absl::StatusOr<uint64_t> number = ParseCount(name, 0, UINT32_MAX - 1); number.ok())
    return static_cast<Id>(*number);
  Entry entry{};
  Entry* found = nullptr;
  std::vector<char> buffer(MiB(1).count());  // A group's entry lists all of its members.
  if (const int error = look_up(name.c_str(), &entry, buffer.data(), buffer.size(), &found);
      error != 0 && error != ENOENT)
    return SystemError(error, "cannot look up the {} {}", kind, Quoted(name));
  if (found == nullptr)
    return Invalid("there is no {} {}; create it, or give its number", kind, Quoted(name));
  return entry.*id;
}

absl::Status ReadMembers(const toml::node& node, bool are_users, Members& members) {
  const toml::array* list = node.as_array();
  if (list != nullptr && list->empty())
    return Invalid(
        "the list is empty, which could mean everyone or no one; name someone, or leave it out");
  for (size_t i = 0; i < (list == nullptr ? 1 : list->size()); ++i) {
    KVTIER_ASSIGN_OR_RETURN(const std::string name, ScalarOf(list == nullptr ? node : (*list)[i]));
    KVTIER_ASSIGN_OR_RETURN(const uint32_t id,
                            are_users ? IdNamed(name, "user", getpwnam_r, &passwd::pw_uid)
                                      : IdNamed(name, "group", getgrnam_r, &group::gr_gid));
    (are_users ? members.users : members.groups).insert(id);
  }
  return absl::OkStatus();
}

absl::Status ReadTenantKey(const std::string& key, const toml::node& node, Quota& quota,
                           Members& members) {
  if (key == "users" || key == "groups") return ReadMembers(node, key == "users", members);
  if (node.is_table())
    return Invalid("a tenant's name that has a dot needs quotes, as in [tenants.\"a.b\"]");
  const bool is_reserve = key == "ram_reserve" || key == "ssd_reserve";
  if (key != "weight" && !is_reserve && key != "ram_limit" && key != "ssd_limit") {
    return Invalid(
        "a tenant has weight, ram_reserve, ram_limit, ssd_reserve, ssd_limit, users and groups; "
        "the daemon's own settings go above the first [tenants] line");
  }
  KVTIER_ASSIGN_OR_RETURN(const std::string text, ScalarOf(node));
  TierQuota& tier = key.starts_with("ram") ? quota.ram : quota.ssd;
  if (key == "weight") {
    KVTIER_ASSIGN_OR_RETURN(quota.weight, ParseCount(text, 1, kMaxTenantWeight));
  } else if (is_reserve) {
    KVTIER_ASSIGN_OR_RETURN(tier.reserve, ParseSize(text));
  } else if (text != "none") {
    KVTIER_ASSIGN_OR_RETURN(tier.limit, ParseSize(text));
  }
  return absl::OkStatus();
}

}  // namespace

void ReadTenants(const toml::node& tenants, const std::string& path, Config& config,
                 Problems& problems) {
  const auto is_table = [&](const toml::node& node) {
    if (!node.is_table())
      problems.push_back(
          Invalid("{}:{}: each tenant needs a table of its own, which begins like [tenants.team-a]",
                  path, node.source().begin.line));
    return node.is_table();
  };
  if (!is_table(tenants)) return;
  for (const auto& [name, table] : *tenants.as_table()) {
    if (!is_table(table)) continue;
    const std::string tenant(name.str());
    Quota& quota = config.quotas[tenant];
    Members members;
    std::set<std::string> seen;
    for (const auto& [spelt, node] : *table.as_table()) {
      const std::string key = absl::StrReplaceAll(std::string(spelt.str()), {{"-", "_"}});
      const absl::Status status = seen.insert(key).second ? ReadTenantKey(key, node, quota, members)
                                                          : Invalid("it is set twice");
      if (!status.ok())
        problems.push_back(
            Within(fmt::format("{}:{}: {} of tenant {}", path, spelt.source().begin.line,
                               Quoted(key), Quoted(tenant)),
                   status));
    }
    if (members != Members()) config.bindings.Bind(tenant, std::move(members));
  }
}

}  // namespace kvtier::daemon
