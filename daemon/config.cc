#include "daemon/config.h"

#include <fmt/format.h>
#include <toml++/toml.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/descriptor_socket.h"
#include "base/errors.h"
#include "base/runtime_dir.h"
#include "base/text.h"
#include "daemon/machine.h"
#include "storage/extent.h"

namespace kvtier::daemon {
namespace {

std::string WithUnderscores(std::string_view name) {
  std::string text(name);
  std::replace(text.begin(), text.end(), '-', '_');
  return text;
}

// In insertions, deletions and replacements of a letter.
size_t EditDistance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

std::string AdviceOnUnknown(const std::string& key, const toml::node& node) {
  if (node.is_table()) return "the file has no [sections] and no dotted keys";
  const std::string typed = absl::AsciiStrToLower(key);
  const auto distance = [&](const Setting& known) { return EditDistance(typed, known.key()); };
  const Setting& nearest = *std::ranges::min_element(Settings(), {}, distance);
  if (distance(nearest) <= std::max<size_t>(2, typed.size() / 4))
    return fmt::format("did you mean {}?", nearest.key());
  std::vector<std::string> related;  // As ram is to ram_size, and drain_seconds to drain.
  for (const Setting& known : Settings()) {
    if (typed.starts_with(known.key() + "_") || known.key().starts_with(typed + "_"))
      related.push_back(known.key());
  }
  return related.empty() ? "kvtierd --help lists them"
                         : fmt::format("did you mean {}?", fmt::join(related, " or "));
}

// Gives the text that a flag would have. The setting's parser judges the rest.
absl::StatusOr<std::string> TextOf(const toml::node& node, const Setting& setting) {
  const std::string_view type = setting.value_name;
  const bool any_text = type == "DIR" || type == "UUID";
  if (const auto* text = node.as_string();
      text != nullptr && !(type == "on|off" && text->get().empty()))
    return **text;
  if (const auto* number = node.as_integer(); number != nullptr && !any_text)
    return std::to_string(**number);
  if (const auto* flag = node.as_boolean();
      flag != nullptr && !any_text && type != "SIZE" && type != "N")
    return **flag ? "on" : "off";
  if (type == "N") return Invalid("the value must be a whole number");
  if (type == "on|off") return Invalid("the value must be true or false");
  return Invalid("the value must be a string{}",
                 type == "SIZE" ? ", like \"8GiB\"" : ", in quotes");
}

absl::StatusOr<toml::table> ParseFile(const std::string& path) {
  if (std::error_code error; std::filesystem::is_directory(path, error))
    return Invalid("--config {} is a directory", path);
  if (access(path.c_str(), R_OK) != 0)
    return Invalid("{}", Message(SystemError(errno, "cannot read --config {}", path)));
  try {
    return toml::parse_file(path);
  } catch (const toml::parse_error& error) {
    return Invalid("{}:{}: {}; the file is TOML in UTF-8, with lines like ram = \"8GiB\"", path,
                   error.source().begin.line, error.description());
  }
}

absl::Status ReadFile(const std::string& path, GivenByName& found) {
  KVTIER_ASSIGN_OR_RETURN(const toml::table table, ParseFile(path));
  for (const auto& [key, node] : table) {
    const std::string name = WithUnderscores(key.str());
    const std::string place = fmt::format("{}:{}", path, key.source().begin.line);
    const auto setting = std::ranges::find(Settings(), name, &Setting::key);
    if (setting == Settings().end()) {
      return Invalid("{}: {} is not a setting; {}", place, Quoted(key.str()),
                     AdviceOnUnknown(name, node));
    }
    Given& given = found[setting->name];
    if (given.chosen) return Invalid("{}: {} is set twice", place, name);
    given = {{}, fmt::format("{}: {}", place, name), place};
    std::vector<const toml::node*> elements;
    if (const toml::array* list = node.as_array(); list != nullptr && setting->is_list) {
      for (const toml::node& element : *list) elements.push_back(&element);
    } else {
      elements.push_back(&node);
    }
    for (const toml::node* element : elements) {
      const absl::StatusOr<std::string> text = TextOf(*element, *setting);
      KVTIER_RETURN_IF_ERROR(Within(given.source, text.status()));
      given.values.push_back(*text);
    }
  }
  return absl::OkStatus();
}

GivenByName Defaults() {
  GivenByName found;
  for (const Setting& setting : Settings()) {
    Given& given = found[setting.name];
    given = {{}, fmt::format("the default of --{}", setting.name), "default", /*chosen=*/false};
    if (!setting.default_value.empty()) given.values.emplace_back(setting.default_value);
  }
  found.at("runtime-dir").values = {OwnRuntimeDir()};
  return found;
}

void ReadEnvironment(GivenByName& found) {
  for (const Setting& setting : Settings()) {
    const std::string variable = "KVTIER_" + absl::AsciiStrToUpper(setting.key());
    const char* value = std::getenv(variable.c_str());
    if (value == nullptr || *value == '\0') continue;
    Given& given = found[setting.name] = {{value}, variable, "environment " + variable};
    if (setting.is_list) given.values = absl::StrSplit(value, ':');
  }
}

absl::Status Reconcile(Config& config) {
  const Given& ssd = config.given.at("ssd");
  config.metrics_required = config.given.at("metrics").chosen;
  config.ssd.may_shrink = ssd.chosen;
  if (config.ssd.budget == Bytes(0)) config.ssd.directories.clear();
  if (ssd.chosen && config.ssd.budget > Bytes(0) && config.ssd.directories.empty())
    return Invalid("{}: there is no SSD tier without a directory; add --ssd-dir", ssd.source);
  if (config.policy.writes_per_day > Bytes(0) && config.policy.kind == PolicyKind::kLru)
    return Invalid("{}: lru writes everything; add --policy benefit",
                   config.given.at("ssd-writes-per-day").source);
  if (config.gpu.pool < kPageSize &&
      (config.gpu.pool > Bytes(0) || config.gpu.share_pool || !config.gpu.pool_devices.empty())) {
    const char* culprit = config.gpu.share_pool ? "share-gpu-pool" : "gpu-device";
    return Invalid(
        "{}: the GPU tier has no room; set --gpu to a size like 2GiB, or leave out its other "
        "settings",
        config.given.at(config.gpu.pool > Bytes(0) ? "gpu" : culprit).source);
  }
  absl::Status path = CheckSocketPath(SocketPath(config.runtime_dir, kMemorySocket));
  if (path.ok()) return path;
  return Error(Code::kFailedPrecondition, "{}: {}", config.given.at("runtime-dir").source,
               Message(path));
}

}  // namespace

std::string Setting::key() const { return WithUnderscores(name); }

absl::StatusOr<Config> LoadConfig(const std::vector<std::vector<std::string>>& flags,
                                  const std::string& file) {
  Config config{.given = Defaults()};
  if (!file.empty()) KVTIER_RETURN_IF_ERROR(ReadFile(file, config.given));
  ReadEnvironment(config.given);
  for (size_t i = 0; i < flags.size(); ++i) {
    const std::string flag = fmt::format("--{}", Settings()[i].name);
    if (!flags[i].empty()) config.given[Settings()[i].name] = {flags[i], flag, "flag " + flag};
  }
  for (const Setting& setting : Settings()) {
    Given& given = config.given[setting.name];
    for (const std::string& value : given.values)
      KVTIER_RETURN_IF_ERROR(Within(given.source, setting.apply(value, config)));
    if (!setting.is_list && !given.values.empty()) given.values = {given.values.back()};
  }
  KVTIER_RETURN_IF_ERROR(Reconcile(config));
  KVTIER_RETURN_IF_ERROR(FitRam(CgroupMemoryLimit(), config));
  KVTIER_RETURN_IF_ERROR(FitSsd(config));
  return config;
}

std::string DescribeConfig(const Config& config) {
  std::string text;
  for (const Setting& setting : Settings()) {
    const Given& given = config.given.at(setting.name);
    const std::string line = fmt::format("{} = {}", setting.key(), setting.Spell(given.values));
    text += fmt::format("{:<39} # {}\n", line, given.origin);
  }
  return text;
}

}  // namespace kvtier::daemon
