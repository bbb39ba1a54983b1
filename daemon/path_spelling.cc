#include "daemon/path_spelling.h"

#include <fmt/format.h>

#include <array>
#include <cstdlib>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/errors.h"
#include "base/text.h"

namespace kvtier::daemon {
namespace {

namespace fs = std::filesystem;

constexpr std::array kSwitches = {"0",  "1",    "auto", "default", "disabled", "false", "nil",
                                  "no", "none", "null", "off",     "on",       "true",  "yes"};

bool HasAny(std::string_view text, std::string_view letters) {
  return text.find_first_of(letters) != std::string_view::npos;
}

bool HasControlCharacter(std::string_view text) {
  return std::ranges::any_of(text, absl::ascii_iscntrl);
}

bool IsOdd(const std::string& name) {
  return HasAny(name, "$%`,;:|\\\"'*?[]{}<>") || HasControlCharacter(name) ||
         name.starts_with('~') || name.starts_with(' ') || name.ends_with(' ') ||
         name.ends_with(" .") || name.ends_with(" ~");
}

bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

bool WouldCreateOddName(const fs::path& path) {
  fs::path so_far;
  return std::ranges::any_of(path, [&](const fs::path& name) {
    so_far /= name;
    return IsOdd(name) && !Exists(so_far);
  });
}

// With ~, $NAME, ${NAME}, $(NAME), %NAME% and systemd's %h replaced as far as they are set here.
std::string Expanded(const std::string& path) {
  std::vector<std::string> names = absl::StrSplit(path, '/');
  for (std::string& name : names) {
    if (name == "~" || name == "%h") name = "$HOME";
    if (!name.starts_with('$') && !name.starts_with('%')) continue;
    std::string variable = name;
    std::erase_if(variable, [](char letter) { return HasAny("$%{}()", {&letter, 1}); });
    if (const char* value = std::getenv(variable.c_str())) name = value;
  }
  return fmt::to_string(fmt::join(names, "/"));
}

std::vector<std::string> Elements(const std::string& path) {
  std::vector<std::string> elements = absl::StrSplit(
      absl::StrReplaceAll(path, {{" /", ",/"}}), absl::ByAnyChar(",;:|\n"), absl::SkipWhitespace());
  for (std::string& element : elements) {
    std::erase_if(element, [](char letter) { return HasAny("[]\"'", {&letter, 1}); });
    element = Expanded(std::string(absl::StripAsciiWhitespace(element)));
  }
  return elements;
}

std::string ListAs(const std::vector<std::string>& paths, const Setting& setting,
                   const Given& given) {
  if (given.from == Given::kFile)
    return fmt::format("{} = {}", setting.key(), setting.Spell(paths));
  if (given.from == Given::kEnvironment)
    return fmt::format("{}={}", given.source, fmt::join(paths, ":"));
  return fmt::format("{} {}", given.source, fmt::join(paths, " " + given.source + " "));
}

absl::Status Explain(const std::string& path, const Setting& setting, const Given& given) {
  const std::string shown = Quoted(path);
  if (path.find("://") != std::string::npos)
    return Invalid("{} is a URL; write a directory of this machine, like \"/var/cache/kvtier\"",
                   shown);
  if (path.find('\\') != std::string::npos) {
    return Invalid("{} has a backslash, which Linux takes as a part of the name; separate with /",
                   shown);
  }
  const std::vector<std::string> elements = Elements(path);
  if (elements.size() > 1 && !HasAny(path, "{")) {
    return setting.is_list ? Invalid("{} would be one directory; for several, write {}", shown,
                                     ListAs(elements, setting, given))
                           : Invalid("{} looks like a list; name one directory", shown);
  }
  const bool can_advise =
      elements.size() == 1 && elements[0].starts_with('/') && !WouldCreateOddName(elements[0]);
  const std::string advice = can_advise ? Quoted(elements[0]) : "";
  if (HasAny(path, "$%`~*?{")) {
    return Invalid("{} has something that only a shell expands; write the full path{}{}", shown,
                   can_advise ? ", like " : "", advice);
  }
  return Invalid("{} has a space, quote or other sign that would become a part of the name; {}",
                 shown,
                 can_advise ? "write " + advice : "leave it out, or create that directory first");
}

}  // namespace

absl::Status CheckPathSpelling(const std::string& path, const Setting& setting,
                               const Given& given) {
  if (path.empty()) return Invalid("the path is empty");
  if (path.find('\0') != std::string::npos) return Invalid("{} holds a zero byte", Quoted(path));
  if (WouldCreateOddName(path) || path.starts_with('~') || path.starts_with('$'))
    return Explain(path, setting, given);
  if (path.starts_with('/') || Exists(path)) return absl::OkStatus();
  if (std::ranges::count(kSwitches, absl::AsciiStrToLower(path)) > 0 || path.starts_with('-')) {
    return Invalid(
        "{} would be the name of a directory; write a full path, or leave the setting out",
        Quoted(path));
  }
  if (given.from != Given::kFile) return absl::OkStatus();
  std::error_code ignored;
  return Invalid("{} depends on where kvtierd is started; write the full path, like {}",
                 Quoted(path), Quoted(fs::absolute(path, ignored).lexically_normal().string()));
}

}  // namespace kvtier::daemon
