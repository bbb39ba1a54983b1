#include "daemon/telemetry/metric_list.h"

#include <algorithm>
#include <limits>
#include <string>

namespace kvtier::daemon {

prometheus::ClientMetric& MetricList::Add(std::string_view name, std::string_view help,
                                          prometheus::MetricType type, const Labels& labels) {
  const std::string full_name = "kvtier_" + std::string(name);
  auto family =
      std::find_if(families_.begin(), families_.end(),
                   [&](const prometheus::MetricFamily& known) { return known.name == full_name; });
  if (family == families_.end())
    family = families_.insert(family, {full_name, std::string(help), type});
  prometheus::ClientMetric& metric = family->metric.emplace_back();
  for (const auto& [label, value] : labels)
    metric.label.push_back({std::string(label), std::string(value)});
  return metric;
}

void MetricList::Latencies(std::string_view name, std::string_view help, const Histogram& histogram,
                           const Labels& labels) {
  auto& out = Add(name, help, prometheus::MetricType::Histogram, labels).histogram;
  out.sample_sum = histogram.sum;
  for (size_t i = 0; i < histogram.buckets.size(); ++i) {
    out.sample_count += histogram.buckets[i];
    out.bucket.push_back({out.sample_count, i < kLatencyBounds.size()
                                                ? kLatencyBounds[i]
                                                : std::numeric_limits<double>::infinity()});
  }
}

}  // namespace kvtier::daemon
