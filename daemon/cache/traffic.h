// What requests have asked for and got, by namespace and by the labels of the metrics.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "base/text.h"
#include "daemon/cache/tenants.h"

namespace kvtier::daemon {

using MissCounts = EnumArray<MissReason, kMissReasonCount, uint64_t>;

struct Traffic {
  uint64_t requests = 0;
  Tokens requested_tokens;
  Tokens hit_tokens;
  double saved_seconds = 0;  // The estimated prefill of the restored tokens.
  MissCounts misses;
};

// One tenant's use of one model, as the metrics show it.
struct Series {
  Traffic traffic;
  PerTier<Bytes> used;
};

// Workers choose the names of tenants and models, so only configured tenants get a series of their
// own, and only so many models. The rest are summed under kOtherLabel.
class SeriesTable {
 public:
  using Labels = std::pair<std::string, std::string>;  // The tenant's and the model's.

  static std::string_view LabelOf(const Tenant& tenant) {
    if (tenant.name.empty()) return kDefaultTenantLabel;
    return tenant.configured ? std::string_view(tenant.name) : kOtherLabel;
  }

  // The series stays where it is until its tenant is forgotten.
  Series& For(const Tenant& tenant, const std::string& model) {
    // Prometheus's format escapes a line break, but would pass a terminal's escape sequences on.
    const bool is_plain =
        std::ranges::none_of(model, [](unsigned char byte) { return std::iscntrl(byte); });
    Labels labels(LabelOf(tenant), is_plain ? model : Quoted(model));
    const auto first = series_.lower_bound({labels.first, ""});
    const auto end = series_.lower_bound({labels.first + '\0', ""});
    if (!series_.contains(labels) &&
        (series_.size() >= kMostSeries || std::distance(first, end) >= kMostModelsOfATenant))
      labels.second = kOtherLabel;
    return series_[labels];
  }
  void Forget(std::string_view tenant) {
    std::erase_if(series_, [&](const auto& entry) { return entry.first.first == tenant; });
  }

  const std::map<Labels, Series>& all() const { return series_; }

 private:
  static constexpr size_t kMostSeries = 256;
  static constexpr ptrdiff_t kMostModelsOfATenant = 16;

  std::map<Labels, Series> series_;
};

}  // namespace kvtier::daemon
