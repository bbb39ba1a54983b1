#include "client/cli/names.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <clocale>
#include <cwchar>

#include "absl/strings/ascii.h"
#include "base/text.h"

namespace kvtier {
namespace {

struct Character {
  std::string_view bytes;
  wchar_t code;
  int columns;  // Negative if it is unknown, unprintable or not UTF-8.
};

// Widths are those of a UTF-8 terminal, whatever the user's locale is.
Character FirstCharacter(std::string_view text) {
  static const locale_t kUtf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const locale_t before = uselocale(kUtf8);
  wchar_t code = 0;
  std::mbstate_t state{};
  const size_t size = std::mbrtowc(&code, text.data(), text.size(), &state);
  const Character character = size >= 1 && size <= text.size()
                                  ? Character{text.substr(0, size), code, wcwidth(code)}
                                  : Character{text.substr(0, 1), static_cast<uint8_t>(text[0]), -1};
  uselocale(before);
  return character;
}

std::string_view LastCharacter(std::string_view text) {
  size_t start = text.size() - 1;
  while (start > 0 && (text[start] & 0xc0) == 0x80) --start;
  return text.substr(start);
}

// Terminals disagree about marks that have no width, and such marks make two names look the same.
std::string Escaped(const Character& character) {
  const std::string quoted = Quoted(character.bytes);
  if (quoted[1] == '\\' || character.columns > 0) return quoted.substr(1, quoted.size() - 2);
  const auto code = std::bit_cast<uint32_t>(character.code);
  return code <= 0xffff ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
}

enum class End { kFront, kBack };

// Takes as many characters from one end of `rest` as fit, and returns them escaped.
std::string TakeEscaped(std::string_view& rest, End end, size_t columns) {
  std::string taken;
  while (!rest.empty()) {
    const Character next = FirstCharacter(end == End::kFront ? rest : LastCharacter(rest));
    const std::string escaped = Escaped(next);
    if (ColumnsOf(escaped) > columns) break;
    columns -= ColumnsOf(escaped);
    taken.insert(end == End::kFront ? taken.size() : 0, escaped);
    end == End::kFront ? rest.remove_prefix(next.bytes.size())
                       : rest.remove_suffix(next.bytes.size());
  }
  return taken;
}

// It cannot look like the tables' own "-", "(default)" and "...".
bool IsPlainWord(std::string_view name) {
  const auto is_plain = [](char letter) {
    return absl::ascii_isalnum(letter) ||
           std::string_view("-_./:@+=").find(letter) != std::string_view::npos;
  };
  return !name.empty() && name != "-" && name.find("...") == std::string_view::npos &&
         std::ranges::all_of(name, is_plain);
}

}  // namespace

std::string ShownName(std::string_view name, size_t most_columns) {
  const std::string quote = IsPlainWord(name) ? "" : "\"";
  std::string_view rest = name;
  const std::string whole = TakeEscaped(rest, End::kFront, most_columns - 2 * quote.size());
  if (rest.empty()) return quote + whole + quote;

  const size_t room = most_columns - 4 * quote.size() - 3;
  const std::string head = TakeEscaped(name, End::kFront, (room + 1) / 2);
  const std::string tail = TakeEscaped(name, End::kBack, room - ColumnsOf(head));
  return fmt::format("{0}{1}{0}...{0}{2}{0}", quote, head, tail);
}

std::string TenantPhrase(std::string_view name) {
  return name.empty() ? "the default tenant" : "tenant " + Quoted(name);
}

size_t ColumnsOf(std::string_view text) {
  size_t columns = 0;
  while (!text.empty()) {
    const Character next = FirstCharacter(text);
    columns += std::max(next.columns, 0);
    text.remove_prefix(next.bytes.size());
  }
  return columns;
}

std::string_view FirstColumns(std::string_view text, size_t columns) {
  size_t end = 0;
  for (size_t used = 0; end < text.size();) {
    const Character next = FirstCharacter(text.substr(end));
    used += std::max(next.columns, 0);
    if (used > columns) break;
    end += next.bytes.size();
  }
  return text.substr(0, end);
}

}  // namespace kvtier
