#include "daemon/config_sources.h"

#include <fmt/format.h>
#include <toml++/toml.h>
#include <unistd.h>

#include <array>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/errors.h"
#include "base/text.h"
#include "daemon/config_tenants.h"
#include "storage/small_file.h"

namespace kvtier::daemon {
namespace {

constexpr std::string_view kPrefix = "KVTIER_";
// A file that has more is not meant as TOML.
constexpr size_t kMostSyntaxErrors = 10;

std::string KeyFor(std::string_view name) {
  return absl::StrReplaceAll(std::string(name), {{"-", "_"}});
}

std::string VariableFor(const std::string& key) {
  return std::string(kPrefix) + absl::AsciiStrToUpper(key);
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

// The keys that may have been meant.
std::vector<std::string> KeysLike(const std::string& key) {
  const std::string typed = absl::AsciiStrToLower(key);
  const auto distance = [&](const Setting& known) { return EditDistance(typed, known.key()); };
  const Setting& nearest = *std::ranges::min_element(Settings(), {}, distance);
  if (distance(nearest) <= std::max<size_t>(2, typed.size() / 4)) return {nearest.key()};
  std::vector<std::string> related;  // As ram is to ram_size, and drain_seconds to drain.
  for (const Setting& known : Settings()) {
    if (typed.starts_with(known.key() + "_") || known.key().starts_with(typed + "_"))
      related.push_back(known.key());
  }
  return related;
}

std::string Suggest(const std::vector<std::string>& names) {
  return names.empty() ? "kvtierd --help lists them"
                       : fmt::format("did you mean {}?", fmt::join(names, " or "));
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

// A line with a syntax error is left out, so that the rest can be judged too.
toml::table Parse(const std::string& path, const std::string& text, Problems& problems) {
  std::vector<std::string> lines = absl::StrSplit(text, '\n');
  for (size_t errors = 0; errors < kMostSyntaxErrors; ++errors) {
    try {
      return toml::parse(fmt::to_string(fmt::join(lines, "\n")));
    } catch (const toml::parse_error& error) {
      const size_t line = error.source().begin.line;
      const bool has_text = line >= 1 && line <= lines.size() && !lines[line - 1].empty();
      if (errors == 0 || has_text) {
        problems.push_back(
            Invalid("{}:{}: {}; the file is TOML in UTF-8, with lines like ram = \"8GiB\"", path,
                    line, error.description()));
      }
      if (!has_text || text.find('\0') != std::string::npos) break;
      lines[line - 1].clear();
    }
  }
  return {};
}

absl::Status ReadValues(const toml::node& node, const Setting& setting, Given& given) {
  std::vector<const toml::node*> elements;
  if (const toml::array* list = node.as_array(); list != nullptr && setting.is_list) {
    for (const toml::node& element : *list) elements.push_back(&element);
  } else {
    elements.push_back(&node);
  }
  for (const toml::node* element : elements) {
    KVTIER_ASSIGN_OR_RETURN(given.values.emplace_back(), TextOf(*element, setting));
  }
  return absl::OkStatus();
}

// What the clients, the build and the tests read, and what Kubernetes and Docker set in a container
// for a service whose name begins with kvtier. `name` has no prefix.
bool IsForOthers(const std::string& name, const std::string& value) {
  constexpr std::array kOurs = {"BIN_DIR", "BUILD_DIR",         "CONFIG", "CUDA", "NVCC",
                                "SOAK",    "SYSTEM_RUNTIME_DIR"};
  const std::string words = "_" + name + "_";
  const auto has = [&](const char* part) { return absl::StrContains(words, part); };
  return std::ranges::count(kOurs, name) > 0 || name.starts_with("TEST_") ||
         has("_SERVICE_HOST_") || has("_SERVICE_PORT_") || name.starts_with("ENV_") ||
         (name == "NAME" && value.starts_with('/')) ||
         (has("_PORT_") &&
          (has("_TCP_") || has("_UDP_") || has("_SCTP_") || absl::StrContains(value, "://")));
}

// Others may use the prefix for variables of their own, so only a near miss stops the daemon.
void ReportUnknown(const std::string& variable, Config& config, Problems& problems) {
  const std::string typed = KeyFor(absl::AsciiStrToLower(variable.substr(kPrefix.size())));
  std::vector<std::string> like =
      typed.starts_with("conf") ? std::vector<std::string>{"config"} : KeysLike(typed);
  const bool near_miss =
      like.size() == 1 && (EditDistance(typed, like[0]) <= (typed.size() > 5 ? 2 : 1) ||
                           std::ranges::is_permutation(typed, like[0]));
  std::ranges::transform(like, like.begin(), VariableFor);
  const std::string text =
      fmt::format("the variable {} is not a setting; {}", Quoted(variable), Suggest(like));
  near_miss ? problems.push_back(absl::InvalidArgumentError(text))
            : config.warnings.push_back(text);
}

}  // namespace

std::string Setting::key() const { return KeyFor(name); }

void ReadFile(const std::string& path, Config& config, Problems& problems) {
  const absl::StatusOr<std::optional<std::string>> text = ReadSmallFile(path);
  if (!text.ok()) return problems.push_back(Invalid("--config: {}", Message(text.status())));
  if (!*text) return problems.push_back(Invalid("--config {} does not exist", path));
  const toml::table table = Parse(path, **text, problems);
  std::multimap<size_t, std::string> keys_by_line;
  for (const auto& [key, node] : table) keys_by_line.emplace(key.source().begin.line, key.str());
  for (const auto& [line, key] : keys_by_line) {
    const toml::node& node = *table.get(key);
    if (key == "tenants") {
      ReadTenants(node, path, config, problems);
      continue;
    }
    const std::string name = KeyFor(key);
    const std::string place = fmt::format("{}:{}", path, line);
    const auto setting = std::ranges::find(Settings(), name, &Setting::key);
    if (setting == Settings().end()) {
      problems.push_back(Invalid(
          "{}: {} is not a setting; {}", place, Quoted(key),
          node.is_table() ? "the file has no [sections] and no dotted keys, except [tenants.NAME]"
                          : Suggest(KeysLike(name))));
      continue;
    }
    Given& given = config.given[setting->name];
    Given read{{}, fmt::format("{}: {}", place, name), place, Given::kFile};
    const absl::Status status = given.chosen()
                                    ? Invalid("{}: {} is set twice", place, name)
                                    : Within(read.source, ReadValues(node, *setting, read));
    if (status.ok()) {
      given = std::move(read);
    } else {
      problems.push_back(status);
      given.refused = true;
    }
  }
}

void ReadEnvironment(Config& config, Problems& problems) {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const auto [variable, value] =
        std::pair<std::string, std::string>(absl::StrSplit(*entry, absl::MaxSplits('=', 1)));
    if (value.empty() || !absl::AsciiStrToUpper(variable).starts_with(kPrefix)) continue;
    const auto setting = std::ranges::find(
        Settings(), variable, [](const Setting& one) { return VariableFor(one.key()); });
    if (setting == Settings().end()) {
      if (!variable.starts_with(kPrefix) || !IsForOthers(variable.substr(kPrefix.size()), value))
        ReportUnknown(variable, config, problems);
      continue;
    }
    Given& given = config.given[setting->name];
    given = {{value}, variable, "environment " + variable, Given::kEnvironment};
    if (setting->is_list && !absl::StrContains(value, "://"))
      given.values = absl::StrSplit(value, ':');
  }
}

}  // namespace kvtier::daemon
