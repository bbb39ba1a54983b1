#include "daemon/config.h"

#include <toml++/toml.h>

#include <cstdlib>
#include <filesystem>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/errors.h"
#include "base/runtime_dir.h"
#include "base/text.h"
#include "storage/extent.h"

namespace kvtier::daemon {
namespace {

// A setting's values, and where they were found.
struct Given {
  std::vector<std::string> values;
  std::string source;
};

using GivenByName = std::map<std::string_view, Given>;

std::string WithUnderscores(std::string_view name) {
  std::string text(name);
  std::replace(text.begin(), text.end(), '-', '_');
  return text;
}

absl::Status AddScalar(const toml::node& node, Given& given) {
  if (const auto* text = node.as_string()) {
    given.values.push_back(text->get());
  } else if (const auto* number = node.as_integer()) {
    given.values.push_back(std::to_string(number->get()));
  } else if (const auto* flag = node.as_boolean()) {
    given.values.emplace_back(flag->get() ? "on" : "off");
  } else {
    return Invalid("{}: the value must be a string, a whole number, true or false", given.source);
  }
  return absl::OkStatus();
}

absl::Status ReadFile(const std::string& path, GivenByName& found) {
  if (std::error_code error; std::filesystem::is_directory(path, error))
    return Invalid("--config {} is a directory", path);
  toml::table table;
  try {
    table = toml::parse_file(path);
  } catch (const toml::parse_error& error) {
    const auto line = error.source().begin.line;
    return Invalid("{}{}: {}", path, line == 0 ? "" : fmt::format(":{}", line),
                   error.description());
  }
  for (const auto& [key, node] : table) {
    const std::string name = WithUnderscores(key.str());
    const std::string place = fmt::format("{}:{}", path, key.source().begin.line);
    const auto setting =
        std::find_if(Settings().begin(), Settings().end(),
                     [&](const Setting& known) { return WithUnderscores(known.name) == name; });
    if (setting == Settings().end())
      return Invalid("{}: {} is not a setting; kvtierd --help lists them", place,
                     Quoted(key.str()));
    if (found.contains(setting->name)) return Invalid("{}: {} is set twice", place, name);
    Given& given = found[setting->name] = {.source = fmt::format("{}: {}", place, name)};
    if (const toml::array* list = node.as_array(); list != nullptr && setting->is_list) {
      for (const toml::node& element : *list) KVTIER_RETURN_IF_ERROR(AddScalar(element, given));
    } else {
      KVTIER_RETURN_IF_ERROR(AddScalar(node, given));
    }
  }
  return absl::OkStatus();
}

void ReadEnvironment(GivenByName& found) {
  for (const Setting& setting : Settings()) {
    const std::string variable = "KVTIER_" + absl::AsciiStrToUpper(WithUnderscores(setting.name));
    const char* value = std::getenv(variable.c_str());
    if (value == nullptr || *value == '\0') continue;
    Given& given = found[setting.name] = {{value}, variable};
    if (setting.is_list) given.values = absl::StrSplit(value, ':');
  }
}

}  // namespace

absl::StatusOr<Config> LoadConfig(const std::vector<std::vector<std::string>>& flags,
                                  const std::string& file) {
  GivenByName found;
  if (!file.empty()) KVTIER_RETURN_IF_ERROR(ReadFile(file, found));
  ReadEnvironment(found);
  for (size_t i = 0; i < flags.size(); ++i) {
    if (!flags[i].empty())
      found[Settings()[i].name] = {flags[i], fmt::format("--{}", Settings()[i].name)};
  }

  Config config{.runtime_dir = DefaultRuntimeDir(), .metrics_required = found.contains("metrics")};
  for (const Setting& setting : Settings()) {
    Given given{.source = fmt::format("the default of --{}", setting.name)};
    if (found.contains(setting.name)) {
      given = found[setting.name];
    } else if (!setting.default_value.empty()) {
      given.values.emplace_back(setting.default_value);
    }
    for (const std::string& value : given.values)
      KVTIER_RETURN_IF_ERROR(Within(given.source, setting.apply(value, config)));
  }
  config.ssd.may_shrink = found.contains("ssd");
  if (found.contains("ssd") && config.ssd.budget == Bytes(0)) config.ssd.directories.clear();
  if (found.contains("ssd") && config.ssd.budget > Bytes(0) && config.ssd.directories.empty()) {
    return Invalid("{}: there is no SSD tier without a directory; add --ssd-dir",
                   found["ssd"].source);
  }
  if (config.policy.writes_per_day > Bytes(0) && config.policy.kind == PolicyKind::kLru)
    return Invalid("{}: lru writes everything; add --policy benefit",
                   found["ssd-writes-per-day"].source);
  if (config.gpu.pool < kPageSize &&
      (config.gpu.pool > Bytes(0) || config.gpu.share_pool || !config.gpu.pool_device.empty())) {
    return Invalid(
        "the GPU tier has no room; set --gpu to a size like 2GiB, or leave out its other settings");
  }
  return config;
}

}  // namespace kvtier::daemon
