#include <fmt/format.h>

#include "absl/strings/ascii.h"
#include "bench/gate/report.h"
#include "bench/gate/tables.h"

namespace kvtier::bench::gate {
namespace {

std::string Escaped(std::string_view text) {
  constexpr std::string_view kMarkup = "\\`*_[]<>|#~&$";
  std::string escaped;
  for (const char c : text) {
    if (kMarkup.find(c) != std::string_view::npos) escaped += '\\';
    escaped += absl::ascii_iscntrl(c) ? ' ' : c;
  }
  return escaped;
}

std::string Row(const std::vector<std::string>& cells) {
  std::string row = "|";
  for (const std::string& cell : cells) row += " " + Escaped(cell) + " |";
  return row + "\n";
}

std::string Render(const Table& table) {
  if (table.rows.empty()) return "";
  std::string text = "\n" + Row(table.header) + "|";
  for (size_t column = 0; column < table.header.size(); ++column)
    text += column < table.text_columns ? "---|" : "--:|";
  text += "\n";
  for (const std::vector<std::string>& row : table.rows) text += Row(row);
  return text;
}

}  // namespace

std::string ToMarkdown(const Samples& samples, const Verdict& verdict) {
  return fmt::format("# {}: {}\n\n{}\n{}{}{}\n{}\n{}{}", Headline(verdict.finding),
                     Escaped(samples.plan.name), Escaped(Provenance(samples)),
                     Render(ChecksTable(verdict)), Render(SummaryTable(samples, verdict)),
                     Render(NotRunTable(samples)), Escaped(HowToRead(samples)),
                     Render(ArmsTable(samples)), Render(HashesTable(samples, false)));
}

}  // namespace kvtier::bench::gate
