#include "daemon/reload.h"

#include <set>

#include "base/errors.h"
#include "daemon/transfer/upkeep.h"

namespace kvtier::daemon {

Reloaded Reloader::Reload() {
  const Lock turn(reloading_);
  const absl::StatusOr<Config> next = LoadConfig(first_.flags, first_.file);
  const absl::StatusOr<Reloaded> done = next.ok() ? Apply(*next) : next.status();
  Reloaded result = done.ok() ? *done
                              : Reloaded{.failure = InOneLine(done.status()),
                                         .need_restart = latest().need_restart};
  if (next.ok()) result.warnings = next->warnings;
  for (const std::string& warning : result.warnings) WriteLog(Level::kWarning, warning);
  if (!done.ok()) {
    Log(Level::kError, "reload failed, the old settings stay: {}", result.failure);
  } else {
    Log(Level::kInfo, "reloaded: {}",
        result.applied.empty() ? "no live setting has changed"
                               : fmt::format("applied {}", fmt::join(result.applied, ", ")));
    if (!result.need_restart.empty())
      Log(Level::kWarning, "restart to apply {}", fmt::join(result.need_restart, ", "));
  }
  const Lock lock(mutex_);
  return latest_ = std::move(result);
}

Reloaded Reloader::latest() const {
  const Lock lock(mutex_);
  return latest_;
}

// A default that follows the machine is no reason to act.
bool Reloader::Differs(const Setting& setting, const Config& next) const {
  const Given& before = in_force_.at(setting.name);
  const Given& after = next.given.at(setting.name);
  return (before.chosen() || after.chosen()) &&
         setting.Spell(before.values) != setting.Spell(after.values);
}

QuotaChanges Reloader::ChangedQuotas(const Config& next) const {
  QuotaChanges changes;
  for (const auto& [name, quota] : quotas_) {
    if (!next.quotas.contains(name)) changes[name] = std::nullopt;
  }
  for (const auto& [name, quota] : next.quotas) {
    if (!quotas_.contains(name) || quotas_.at(name) != quota) changes[name] = quota;
  }
  return changes;
}

absl::StatusOr<Reloaded> Reloader::Apply(const Config& next) {
  // The SSD's limits are live only for the tier that is running.
  const bool same_ssd = driver_.shares() != nullptr && !next.ssd.directories.empty() &&
                        in_force_.at("ssd-dir").values == next.given.at("ssd-dir").values;
  Reloaded result;
  std::set<std::string_view> live;
  for (const Setting& setting : Settings()) {
    if (!Differs(setting, next)) continue;
    const bool of_ssd = setting.name == "ssd" || setting.name == "min-free";
    if (setting.change == Setting::kLive && (same_ssd || !of_ssd)) {
      live.insert(setting.name);
      result.applied.push_back(setting.key());
    } else {
      result.need_restart.push_back(setting.key());
    }
  }

  // Whatever can be refused comes first.
  const QuotaChanges quotas = ChangedQuotas(next);
  KVTIER_RETURN_IF_ERROR(CheckIsolation(next.bindings, first_));
  if (!quotas.empty())
    KVTIER_RETURN_IF_ERROR(upkeep_.CheckQuotas(
        quotas, live.contains("ssd") ? std::optional(next.ssd.budget) : std::nullopt));
  if (live.contains("ssd") || live.contains("min-free")) {
    const auto if_changed = [&](std::string_view name, Bytes size) {
      return live.contains(name) ? std::optional(size) : std::nullopt;
    };
    KVTIER_RETURN_IF_ERROR(Within(next.given.at(live.contains("ssd") ? "ssd" : "min-free").source,
                                  upkeep_.BeginLimits(if_changed("ssd", next.ssd.budget),
                                                      if_changed("min-free", next.ssd.min_free))));
  }
  if (!quotas.empty() || next.bindings != bindings_) result.applied.emplace_back("tenants");
  quotas_ = next.quotas;
  driver_.SetBindings(bindings_ = next.bindings);
  driver_.Run([&](Cache& cache) {
    for (const auto& [name, quota] : quotas) cache.SetQuota(name, quota);
    cache.SetTenantIdleTime(next.tenant_idle_time);
  });
  SetLogLevel(next.log_level);
  driver_.meter().SetLimits(next.criteria);
  drain_time_ = next.drain_time;
  for (const std::string_view name : live) in_force_[name] = next.given.at(name);
  return result;
}

}  // namespace kvtier::daemon
