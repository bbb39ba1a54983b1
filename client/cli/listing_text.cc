#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/text.h"
#include "client/cli/listing.h"
#include "client/cli/names.h"
#include "client/cli/output.h"
#include "client/cli/table.h"

namespace kvtier {
namespace {

// What kvtier top leaves out of a narrow terminal, first to last.
constexpr std::array<std::string_view, 12> kOptionalColumns = {
    "uid", "bound", "state", "last use",  "saved/s",    "models",
    "gpu", "ssd",   "ram",   "namespace", "differs in", "commonest miss"};

std::string TimeSpan(double seconds) {
  if (seconds < 100) return fmt::format("{:.{}f} s", seconds, seconds < 10 ? 1 : 0);
  if (seconds < 100 * 60) return fmt::format("{:.1f} min", seconds / 60);
  if (seconds < 100 * 3600) return fmt::format("{:.1f} h", seconds / 3600);
  return fmt::format("{:.0f} days", seconds / 86400);
}

Cell Figure(std::string_view title, std::string text) {
  return {title, Cell::kFigure, std::move(text)};
}

Cell Words(std::string_view title, std::string text) {
  return {title, Cell::kWords, std::move(text)};
}

template <typename Names = std::vector<std::string>>
Cell NamesCell(std::string_view title, const Names& names) {
  return {title, Cell::kWords, "", {names.begin(), names.end()}};
}

template <typename Names = std::vector<std::string>>
Cell TenantsCell(std::string_view title, const Names& names) {
  Cell cell = NamesCell(title, names);
  if (std::erase(cell.names, "") > 0) cell.text = "(default)";
  return cell;
}

std::string CommonestMiss(const v1::NamespaceRow& row) {
  if (row.misses().empty()) return "";
  return std::ranges::max(row.misses(), {}, &v1::MissCount::requests).reason();
}

// The columns that tenants, models and namespaces share.
class UsageColumns {
 public:
  explicit UsageColumns(const Listing& listing)
      : interval_seconds_(listing.interval_seconds),
        gpu_(std::ranges::any_of(listing.models, &v1::NamespaceRow::gpu_bytes)) {}

  std::vector<Cell> After(std::vector<Cell> cells, const v1::NamespaceRow& row) const {
    if (gpu_) cells.push_back(Figure("gpu", Size(row.gpu_bytes())));
    const double requests = static_cast<double>(row.requests());
    const double saved = row.saved_prefill_seconds();
    cells.insert(
        cells.end(),
        {Figure("ram", Size(row.ram_bytes())), Figure("ssd", Size(row.ssd_bytes())),
         interval_seconds_ ? Figure("req/s", fmt::format("{:.1f}", requests / *interval_seconds_))
                           : Figure("requests", std::to_string(row.requests())),
         Figure("hit rate", Percent(row.hit_tokens(), row.requested_tokens())),
         interval_seconds_ ? Figure("saved/s", fmt::format("{:.2f} s", saved / *interval_seconds_))
                           : Figure("saved", TimeSpan(saved)),
         Figure("last use",
                row.has_last_use_seconds_ago() ? TimeSpan(row.last_use_seconds_ago()) : ""),
         Words("commonest miss", CommonestMiss(row))});
    return cells;
  }

 private:
  std::optional<double> interval_seconds_;
  bool gpu_;
};

std::vector<Cell> LimitCells(const v1::TenantRow& tenant) {
  const auto limit = [](const v1::TierQuota& quota) {
    return quota.has_limit_bytes() ? Size(quota.limit_bytes()) : "none";
  };
  return {TenantsCell("limits of", {tenant.name()}),
          Figure("weight", std::to_string(tenant.weight())),
          Figure("ram reserve", Size(tenant.ram().reserve_bytes())),
          Figure("ram limit", limit(tenant.ram())),
          Figure("ssd reserve", Size(tenant.ssd().reserve_bytes())),
          Figure("ssd limit", limit(tenant.ssd())),
          Words("bound", tenant.bound() ? "yes" : "no")};
}

// All of a GPU's UUID is too wide for a table, and its first part is enough to find the GPU.
std::vector<std::string> ShortUuids(const v1::WorkerRow& worker) {
  std::vector<std::string> uuids;
  for (const std::string& uuid : worker.devices())
    uuids.push_back(uuid.substr(0, uuid.find('-', 4)));
  return uuids;
}

// In order of importance.
std::array<Table, 5> TablesOf(const Listing& listing) {
  std::array<Table, 5> tables;
  auto& [tenants, models, namespaces, workers, limits] = tables;
  const UsageColumns usage(listing);
  for (const auto& [row, sum] : listing.tenants) {
    tenants.Add(usage.After(
        {TenantsCell("tenant", {row.name()}), Words("state", row.active() ? "active" : "idle")},
        sum));
    if (row.configured()) limits.Add(LimitCells(row));
  }
  for (const v1::NamespaceRow& sum : listing.models)
    models.Add(usage.After({NamesCell("model", {sum.model()})}, sum));
  const bool any_differs =
      std::ranges::any_of(listing.namespaces, &v1::NamespaceRow::differing_fields_size);
  for (const v1::NamespaceRow& row : listing.namespaces) {
    std::vector<Cell> cells =
        usage.After({Words("namespace", row.id()), TenantsCell("tenant", {row.tenant()}),
                     NamesCell("model", {row.model()})},
                    row);
    if (any_differs) cells.push_back(NamesCell("differs in", row.differing_fields()));
    namespaces.Add(std::move(cells));
  }
  for (const v1::WorkerRow& row : listing.workers) {
    workers.Add({NamesCell("worker", {row.name()}),
                 Figure("pid", row.pid() == 0 ? "" : std::to_string(row.pid())),
                 Figure("uid", std::to_string(row.uid())), NamesCell("gpus", ShortUuids(row)),
                 TenantsCell("tenants", row.tenants()), NamesCell("models", row.models())});
  }
  return tables;
}

// Deals the lines out a row at a time, so that a long table does not crowd out the others. A table
// also costs a blank line and its titles, and is left out if it would show no row.
std::array<size_t, 5> RowsThatFit(const std::array<Table, 5>& tables, size_t lines) {
  std::array<size_t, 5> rows{};
  for (size_t before = 0; std::exchange(before, lines) != lines;) {
    for (size_t i = 0; i < tables.size(); ++i) {
      const size_t more = std::min<size_t>(rows[i] == 0 ? 2 : 1, tables[i].size() - rows[i]);
      const size_t cost = rows[i] == 0 ? more + 2 : more;
      if (more == 0 || cost > lines) continue;
      rows[i] += more;
      lines -= cost;
    }
  }
  return rows;
}

std::string Paragraph(const std::vector<std::string>& lines, size_t columns = SIZE_MAX) {
  std::string text;
  for (const std::string& line : lines) text += fmt::format("{}\n", FirstColumns(line, columns));
  return text;
}

}  // namespace

std::string ListingText(const Listing& listing) {
  std::vector<std::string> paragraphs;
  for (const Table& table : TablesOf(listing)) {
    if (table.size() > 0) paragraphs.push_back(Paragraph(table.Lines()));
  }
  if (paragraphs.empty()) return "No tenants, namespaces or workers to show.\n";
  return fmt::format("{}", fmt::join(paragraphs, "\n"));
}

std::string TopText(const Listing& listing, const v1::StatusReply& status, Screen screen) {
  std::vector<std::string> tiers;
  for (const v1::TierStatus& tier : status.tiers())
    tiers.push_back(fmt::format("{} {} of {}", tier.name(), Size(tier.used_bytes()),
                                Size(tier.capacity_bytes())));
  std::vector<std::string> lines = {
      fmt::format("kvtierd, up {}; rates over the last {}; Ctrl-C quits",
                  TimeSpan(status.uptime_seconds()),
                  TimeSpan(listing.interval_seconds.value_or(0))),
      fmt::format("{}", fmt::join(tiers, ", "))};
  lines.resize(std::min(lines.size(), screen.lines));

  std::string text = Paragraph(lines, screen.columns);
  const std::array<Table, 5> tables = TablesOf(listing);
  const std::array<size_t, 5> rows = RowsThatFit(tables, screen.lines - lines.size());
  for (size_t i = 0; i < tables.size(); ++i) {
    if (rows[i] > 0)
      text += "\n" +
              Paragraph(tables[i].Lines(screen.columns, rows[i], kOptionalColumns), screen.columns);
  }
  return text;
}

std::string TenantLimitsText(const v1::TenantRow& tenant) {
  Table table;
  table.Add(LimitCells(tenant));
  return Paragraph(table.Lines());
}

}  // namespace kvtier
