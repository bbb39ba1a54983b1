#pragma once

#include <prometheus/metric_family.h>

#include <string_view>
#include <utility>
#include <vector>

#include "daemon/telemetry/meter.h"

namespace kvtier::daemon {

using Labels = std::vector<std::pair<std::string_view, std::string_view>>;

// Gathers samples into families, whose names get the prefix "kvtier_".
class MetricList {
 public:
  void Counter(std::string_view name, std::string_view help, auto value,
               const Labels& labels = {}) {
    Add(name, help, prometheus::MetricType::Counter, labels).counter.value =
        static_cast<double>(value);
  }
  void Gauge(std::string_view name, std::string_view help, auto value, const Labels& labels = {}) {
    Add(name, help, prometheus::MetricType::Gauge, labels).gauge.value = static_cast<double>(value);
  }
  void Latencies(std::string_view name, std::string_view help, const Histogram& histogram,
                 const Labels& labels = {});

  std::vector<prometheus::MetricFamily> Take() && { return std::move(families_); }

 private:
  prometheus::ClientMetric& Add(std::string_view name, std::string_view help,
                                prometheus::MetricType type, const Labels& labels);

  std::vector<prometheus::MetricFamily> families_;
};

}  // namespace kvtier::daemon
