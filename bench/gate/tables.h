// The content of the reports, as plain text that each format escapes in its own way.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "bench/gate/metrics.h"
#include "bench/gate/verdict.h"

namespace kvtier::bench::gate {

struct Table {
  std::vector<std::string> header;
  std::vector<std::vector<std::string>> rows;
  size_t text_columns = SIZE_MAX;  // Those after them hold numbers.
};

// "Promoted", "Rejected" or "No verdict".
std::string_view Headline(Finding finding);
std::string Provenance(const Samples& samples);
std::string HowToRead(const Samples& samples);

Table ChecksTable(const Verdict& verdict);
Table SummaryTable(const Samples& samples, const Verdict& verdict);
Table NotRunTable(const Samples& samples);
Table ArmsTable(const Samples& samples);
// With `by_cell`, each cell's too.
Table HashesTable(const Samples& samples, bool by_cell);

std::string DescribeCell(const Samples& samples, size_t index);
// The arms as they ran, with " | " between repeats.
std::string OrderOfRuns(const CellRecord& cell);
// Each arm's median over the repeats. Leaves out metrics that no arm has.
Table MetricsTable(const Samples& samples, size_t cell, std::span<const Metric> metrics,
                   const std::string& title);

}  // namespace kvtier::bench::gate
