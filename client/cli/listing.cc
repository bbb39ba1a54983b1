#include "client/cli/listing.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "base/text.h"
#include "client/cli/names.h"

namespace kvtier {
namespace {

using MissCounts = std::map<std::string, uint64_t>;

MissCounts MissesOf(const v1::NamespaceRow& row) {
  MissCounts counts;
  for (const v1::MissCount& miss : row.misses()) counts[miss.reason()] = miss.requests();
  return counts;
}

void SetMisses(v1::NamespaceRow& row, const MissCounts& counts) {
  row.clear_misses();
  for (const auto& [reason, requests] : counts) {
    if (requests == 0) continue;
    v1::MissCount& miss = *row.add_misses();
    miss.set_reason(reason);
    miss.set_requests(requests);
  }
}

void AddTo(v1::NamespaceRow& sum, const v1::NamespaceRow& row) {
  sum.set_gpu_bytes(sum.gpu_bytes() + row.gpu_bytes());
  sum.set_ram_bytes(sum.ram_bytes() + row.ram_bytes());
  sum.set_ssd_bytes(sum.ssd_bytes() + row.ssd_bytes());
  sum.set_requests(sum.requests() + row.requests());
  sum.set_requested_tokens(sum.requested_tokens() + row.requested_tokens());
  sum.set_hit_tokens(sum.hit_tokens() + row.hit_tokens());
  sum.set_saved_prefill_seconds(sum.saved_prefill_seconds() + row.saved_prefill_seconds());
  if (row.has_last_use_seconds_ago() &&
      (!sum.has_last_use_seconds_ago() || row.last_use_seconds_ago() < sum.last_use_seconds_ago()))
    sum.set_last_use_seconds_ago(row.last_use_seconds_ago());
  MissCounts misses = MissesOf(sum);
  for (const v1::MissCount& miss : row.misses()) misses[miss.reason()] += miss.requests();
  SetMisses(sum, misses);
}

// A namespace that was emptied and closed in between counts from zero again.
void Deduct(v1::NamespaceRow& row, const v1::NamespaceRow& earlier) {
  if (row.requests() < earlier.requests()) return;
  const auto less = [](auto now, auto before) { return now - std::min(now, before); };
  row.set_requests(row.requests() - earlier.requests());
  row.set_requested_tokens(less(row.requested_tokens(), earlier.requested_tokens()));
  row.set_hit_tokens(less(row.hit_tokens(), earlier.hit_tokens()));
  row.set_saved_prefill_seconds(less(row.saved_prefill_seconds(), earlier.saved_prefill_seconds()));
  MissCounts misses = MissesOf(row);
  for (const v1::MissCount& miss : earlier.misses())
    misses[miss.reason()] = less(misses[miss.reason()], miss.requests());
  SetMisses(row, misses);
}

auto Identity(const v1::NamespaceRow& row) { return std::tie(row.tenant(), row.model(), row.id()); }

template <typename Names>
bool Admits(const std::optional<std::string>& wanted, const Names& names) {
  return !wanted || std::ranges::count(names, *wanted) > 0;
}

bool IsBusier(const v1::NamespaceRow& one, const v1::NamespaceRow& other) {
  return std::pair(one.requests(), one.ram_bytes() + one.ssd_bytes()) >
         std::pair(other.requests(), other.ram_bytes() + other.ssd_bytes());
}

}  // namespace

Listing Summarize(const v1::ListReply& list, const ListFilter& filter,
                  std::optional<double> interval_seconds) {
  Listing listing{.interval_seconds = interval_seconds};
  std::map<std::string, Listing::Tenant> tenants;
  std::map<std::string, v1::NamespaceRow> models;
  for (const v1::NamespaceRow& row : list.namespaces()) {
    if (filter.tenant.value_or(row.tenant()) != row.tenant() ||
        filter.model.value_or(row.model()) != row.model())
      continue;
    listing.namespaces.push_back(row);
    AddTo(tenants[row.tenant()].sum, row);
    AddTo(models[row.model()], row);
  }
  for (const v1::TenantRow& row : list.tenants()) {
    if (filter.model ? tenants.contains(row.name())
                     : filter.tenant.value_or(row.name()) == row.name())
      tenants[row.name()].row = row;
  }
  for (const auto& [name, tenant] : tenants)
    listing.tenants.emplace_back(tenant).row.set_name(name);
  for (const auto& [name, sum] : models) listing.models.emplace_back(sum).set_model(name);
  for (const v1::WorkerRow& row : list.workers()) {
    if (Admits(filter.tenant, row.tenants()) && Admits(filter.model, row.models()))
      listing.workers.push_back(row);
  }

  std::ranges::sort(listing.namespaces, {}, Identity);
  std::ranges::sort(listing.workers, {},
                    [](const v1::WorkerRow& row) { return std::pair(row.name(), row.pid()); });
  if (interval_seconds) {
    std::ranges::stable_sort(listing.tenants, IsBusier, &Listing::Tenant::sum);
    std::ranges::stable_sort(listing.models, IsBusier);
    std::ranges::stable_sort(listing.namespaces, IsBusier);
  }
  return listing;
}

v1::ListReply CountsSince(v1::ListReply list, const v1::ListReply& earlier) {
  std::map<decltype(Identity({})), const v1::NamespaceRow*> before;
  for (const v1::NamespaceRow& row : earlier.namespaces()) before.emplace(Identity(row), &row);
  for (v1::NamespaceRow& row : *list.mutable_namespaces()) {
    if (const auto found = before.find(Identity(row)); found != before.end())
      Deduct(row, *found->second);
  }
  return list;
}

void WarnOfUnknownNames(const v1::ListReply& list, const ListFilter& filter) {
  if (filter.tenant &&
      std::ranges::count(list.tenants(), *filter.tenant, &v1::TenantRow::name) == 0) {
    const bool means_default = *filter.tenant == "(default)" || *filter.tenant == "default";
    fmt::print(stderr, "kvtier: nothing of {} is stored, open or configured; {}\n",
               TenantPhrase(*filter.tenant),
               means_default ? "name the default tenant with --tenant \"\""
                             : "kvtier ls lists the tenants");
  }
  if (filter.model &&
      std::ranges::count(list.namespaces(), *filter.model, &v1::NamespaceRow::model) == 0)
    fmt::print(stderr, "kvtier: nothing of {} is stored or open; kvtier ls lists the models\n",
               Quoted(*filter.model));
}

}  // namespace kvtier
