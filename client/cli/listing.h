// What kvtier ls and kvtier top show. The daemon counts by namespace, and the sums are made here.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/cli/live.h"
#include "kvtier/v1/admin.pb.h"

namespace kvtier {

struct ListFilter {
  std::optional<std::string> tenant;  // Empty for the default tenant.
  std::optional<std::string> model;
};

struct Listing {
  struct Tenant {
    v1::TenantRow row;
    v1::NamespaceRow sum;
  };

  // Present if the counts are those of an interval, and not totals.
  std::optional<double> interval_seconds;
  // In order of name. With an interval, the busiest come first.
  std::vector<Tenant> tenants;
  std::vector<v1::NamespaceRow> models;  // Sums, with `model` set.
  std::vector<v1::NamespaceRow> namespaces;
  std::vector<v1::WorkerRow> workers;
};

Listing Summarize(const v1::ListReply& list, const ListFilter& filter,
                  std::optional<double> interval_seconds = std::nullopt);

// `list` with only the requests that came after `earlier`, which is from the same daemon.
v1::ListReply CountsSince(v1::ListReply list, const v1::ListReply& earlier);

// A mistyped name would otherwise look like a tenant or a model that has nothing stored.
void WarnOfUnknownNames(const v1::ListReply& list, const ListFilter& filter);

std::string ListingText(const Listing& listing);
std::string TopText(const Listing& listing, const v1::StatusReply& status, Screen screen);
std::string TenantLimitsText(const v1::TenantRow& tenant);
// With an interval, on one line.
std::string ListingJson(const Listing& listing);

}  // namespace kvtier
