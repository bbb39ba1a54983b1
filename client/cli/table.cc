#include "client/cli/table.h"

#include <fmt/format.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "client/cli/names.h"

namespace kvtier {
namespace {

constexpr size_t kWidestName = 48;
constexpr size_t kNarrowestName = 16;
constexpr size_t kNamesPerCell = 3;

using Rows = std::span<const std::vector<Cell>>;

std::string CellText(const Cell& cell, size_t name_width) {
  std::vector<std::string> parts;
  if (!cell.text.empty()) parts.push_back(cell.text);
  const size_t shown = std::min(cell.names.size(), kNamesPerCell);
  for (size_t i = 0; i < shown; ++i) parts.push_back(ShownName(cell.names[i], name_width));
  if (shown < cell.names.size())
    parts.push_back(fmt::format("and {} more", cell.names.size() - shown));
  return parts.empty() ? "-" : fmt::format("{}", fmt::join(parts, ", "));
}

std::vector<std::string> Aligned(const std::vector<Cell>& heads, Rows rows, size_t name_width,
                                 std::span<const std::string_view> left_out) {
  std::vector<std::string> lines(rows.size() + 1);
  for (size_t column = 0; column < heads.size(); ++column) {
    if (std::ranges::count(left_out, heads[column].title) > 0) continue;
    std::vector<std::string> texts = {std::string(heads[column].title)};
    for (const std::vector<Cell>& row : rows) texts.push_back(CellText(row[column], name_width));
    const size_t width = ColumnsOf(std::ranges::max(texts, {}, ColumnsOf));
    for (size_t i = 0; i < lines.size(); ++i) {
      const std::string padding(width - ColumnsOf(texts[i]), ' ');
      lines[i] +=
          (heads[column].kind == Cell::kFigure ? padding + texts[i] : texts[i] + padding) + "  ";
    }
  }
  for (std::string& line : lines) absl::StripTrailingAsciiWhitespace(&line);
  return lines;
}

}  // namespace

std::vector<std::string> Table::Lines(size_t width, size_t most_rows,
                                      std::span<const std::string_view> optional) const {
  if (rows_.empty() || most_rows == 0) return {};
  const Rows shown = Rows(rows_).first(size() <= most_rows ? size() : most_rows - 1);
  size_t name_width = kWidestName;
  size_t left_out = 0;
  std::vector<std::string> lines;
  for (;;) {
    lines = Aligned(rows_.front(), shown, name_width, optional.first(left_out));
    if (ColumnsOf(std::ranges::max(lines, {}, ColumnsOf)) <= width) break;
    if (name_width > kNarrowestName) {
      name_width -= 8;
    } else if (left_out++ == optional.size()) {
      break;
    }
  }
  if (shown.size() < size()) lines.push_back(fmt::format("({} more)", size() - shown.size()));
  return lines;
}

}  // namespace kvtier
