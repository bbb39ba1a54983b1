#include "daemon/config.h"

#include <fmt/format.h>
#include <unistd.h>

#include "absl/strings/str_replace.h"
#include "base/descriptor_socket.h"
#include "base/errors.h"
#include "base/runtime_dir.h"
#include "base/size_text.h"
#include "base/text.h"
#include "daemon/config_sources.h"
#include "daemon/ledger.h"
#include "daemon/machine.h"
#include "daemon/path_spelling.h"
#include "daemon/remote/object_store.h"
#include "daemon/waiting.h"
#include "storage/extent.h"
#include "storage/small_file.h"
#include "storage/ssd/directory.h"

namespace kvtier::daemon {
namespace {

GivenByName Defaults() {
  GivenByName found;
  for (const Setting& setting : Settings()) {
    Given& given = found[setting.name];
    given = {{}, fmt::format("the default of --{}", setting.name), "default"};
    if (!setting.default_value.empty()) given.values.emplace_back(setting.default_value);
  }
  found.at("runtime-dir").values = {OwnRuntimeDir()};
  found.at("state-dir").values = {DefaultStateDir()};
  return found;
}

// Returns whether all of the values are valid, without changing a Config.
bool Validate(const Setting& setting, const Given& given, Problems& problems) {
  const size_t before = problems.size();
  Config scratch;
  for (const std::string& value : given.values) {
    const absl::Status status = setting.value_name == "DIR" && given.chosen()
                                    ? CheckPathSpelling(value, setting, given)
                                    : setting.apply(value, scratch);
    if (!status.ok()) problems.push_back(Within(given.source, status));
  }
  return problems.size() == before;
}

bool AnyRefused(const Config& config, std::initializer_list<std::string_view> names) {
  return std::ranges::any_of(names,
                             [&](std::string_view name) { return config.given.at(name).refused; });
}

void CheckDirectories(Config& config, Problems& problems) {
  const Given& runtime = config.given.at("runtime-dir");
  if (const absl::Status path = CheckSocketPath(SocketPath(config.runtime_dir, kMemorySocket));
      !path.ok())
    problems.push_back(Error(Code::kFailedPrecondition, "{}: {}", runtime.source, Message(path)));
  const Given& state = config.given.at("state-dir");
  if (state.chosen() && IsWithin(config.state_dir, config.runtime_dir)) {
    problems.push_back(Invalid("{}: it must outlive a reboot, so it cannot lie in --runtime-dir {}",
                               state.source, config.runtime_dir));
  }
  const auto check_writable = [dir = config.state_dir] {
    const std::string existing = NearestExisting(dir);
    return access((existing + "/").c_str(), W_OK | X_OK) == 0
               ? absl::OkStatus()
               : SystemError(errno, "cannot write in {}", existing);
  };
  if (const absl::Status writable =
          UnlessHung(kTimeToLookAtDisk, check_writable).value_or(absl::OkStatus());
      !writable.ok()) {
    config.warnings.push_back(
        fmt::format("kvtier invalidate and clear will fail: {}; choose another --state-dir",
                    Message(writable)));
  }
  for (const std::string& ssd : config.ssd.directories) {
    const auto keep_apart = [&](const std::string& other, std::string_view name) {
      if (!IsWithin(other, ssd)) return;
      problems.push_back(Invalid("{}: {} would hold {} {}; each needs a directory of its own",
                                 config.given.at("ssd-dir").source, ssd, name, other));
    };
    keep_apart(config.runtime_dir, "--runtime-dir");
    if (state.chosen()) keep_apart(config.state_dir, "--state-dir");
    if (!state.chosen() && IsWithin(config.state_dir, ssd)) {
      config.warnings.push_back(fmt::format(
          "emptying {} would lose the record of invalidations too; set --state-dir", ssd));
    }
    for (const std::string& other : config.ssd.directories) {
      if (&other < &ssd || (&other > &ssd && !IsWithin(ssd, other))) keep_apart(other, "--ssd-dir");
    }
  }
}

void Reconcile(Config& config, Problems& problems) {
  const Given& ssd = config.given.at("ssd");
  config.metrics_required = config.given.at("metrics").chosen();
  config.ssd.may_shrink = ssd.chosen() || ssd.refused;
  if (config.ssd.budget == Bytes(0)) config.ssd.directories.clear();
  if (ssd.chosen() && config.ssd.budget > Bytes(0) && config.ssd.directories.empty() &&
      !AnyRefused(config, {"ssd-dir"})) {
    problems.push_back(
        Invalid("{}: there is no SSD tier without a directory; add --ssd-dir", ssd.source));
  }
  if (config.policy.writes_per_day > Bytes(0) && config.policy.kind == PolicyKind::kLru &&
      !AnyRefused(config, {"policy"})) {
    problems.push_back(Invalid("{}: lru writes everything; add --policy benefit",
                               config.given.at("ssd-writes-per-day").source));
  }
  if (config.gpu.pool < kPageSize && !AnyRefused(config, {"gpu"}) &&
      (config.gpu.pool > Bytes(0) || config.gpu.share_pool || !config.gpu.pool_devices.empty())) {
    const char* culprit = config.gpu.share_pool ? "share-gpu-pool" : "gpu-device";
    problems.push_back(Invalid(
        "{}: the GPU tier has no room; set --gpu to a size like 2GiB, or leave out its other "
        "settings",
        config.given.at(config.gpu.pool > Bytes(0) ? "gpu" : culprit).source));
  }
  if (config.remote.address) {
    problems.push_back(Within(config.given.at("remote").source,
                              ObjectStore::Open(*config.remote.address, {}).status()));
  }
  CheckDirectories(config, problems);
}

}  // namespace

absl::Status Combined(const Problems& problems) {
  if (problems.empty()) return absl::OkStatus();
  std::vector<std::string> lines;
  for (const absl::Status& problem : problems) lines.push_back(OneLine(Message(problem)));
  return Error(std::ranges::any_of(problems, absl::IsInvalidArgument) ? Code::kInvalidArgument
                                                                      : problems.front().code(),
               "{}", fmt::join(lines, "\n"));
}

Config ReadConfig(const std::vector<std::vector<std::string>>& flags, const std::string& file,
                  Problems& problems) {
  const GivenByName defaults = Defaults();
  Config config{.flags = flags, .file = file, .given = defaults};
  if (!file.empty()) ReadFile(file, config, problems);
  ReadEnvironment(config, problems);
  for (size_t i = 0; i < flags.size(); ++i) {
    const std::string flag = fmt::format("--{}", Settings()[i].name);
    if (!flags[i].empty())
      config.given[Settings()[i].name] = {flags[i], flag, "flag " + flag, Given::kFlag};
  }
  for (const Setting& setting : Settings()) {
    Given& given = config.given[setting.name];
    if (!Validate(setting, given, problems)) {
      given = defaults.at(setting.name);
      given.refused = true;
    }
    if (!setting.is_list && !given.values.empty()) given.values = {given.values.back()};
    for (const std::string& value : given.values) setting.apply(value, config).IgnoreError();
  }
  Reconcile(config, problems);
  problems.push_back(FitSsd(config));
  if (!AnyRefused(config, {"ram"}))
    problems.push_back(FitRam(CgroupMemoryLimit(), VisibleGpus(), config));
  if (!AnyRefused(config, {"ram", "ssd", "ssd-dir"}))
    problems.push_back(
        Within(file, CheckQuotas(config.quotas, config.ram,
                                 config.ssd.directories.empty() ? Bytes(0) : config.ssd.budget)));
  problems.push_back(CheckIsolation(config.bindings, config));
  std::erase(problems, absl::OkStatus());
  return config;
}

std::string InOneLine(const absl::Status& combined) {
  return absl::StrReplaceAll(combined.message(), {{"\n", "; "}});
}

absl::StatusOr<Config> LoadConfig(const std::vector<std::vector<std::string>>& flags,
                                  const std::string& file) {
  Problems problems;
  Config config = ReadConfig(flags, file, problems);
  KVTIER_RETURN_IF_ERROR(Combined(problems));
  return config;
}

absl::Status CheckIsolation(const Bindings& bindings, const Config& sharing) {
  if (bindings.empty() || !(sharing.arena_view || sharing.gpu.share_pool)) return absl::OkStatus();
  return Invalid(
      "{}: it shows every tenant's bytes to every worker, so no tenant can be bound to users or "
      "groups; "
      "start the daemon without it",
      sharing.given.at(sharing.arena_view ? "arena-view" : "share-gpu-pool").source);
}

std::string DescribeConfig(const Config& config) {
  std::string text;
  for (const Setting& setting : Settings()) {
    const Given& given = config.given.at(setting.name);
    const std::string line = fmt::format("{} = {}", setting.key(), setting.Spell(given.values));
    text += fmt::format("{:<39} # {}\n", line, given.origin);
  }
  const auto of_tier = [](const TierQuota& tier) {
    return fmt::format("reserve {}, limit {}", FormatSize(tier.reserve),
                       tier.limit ? FormatSize(*tier.limit) : "none");
  };
  for (const auto& [name, quota] : config.quotas) {
    text += fmt::format("# tenant {}: weight {}; RAM {}; SSD {}; {}\n", Quoted(name), quota.weight,
                        of_tier(quota.ram), of_tier(quota.ssd),
                        config.bindings.IsBound(name) ? "bound" : "not bound");
  }
  return text;
}

}  // namespace kvtier::daemon
