#pragma once

#include <prometheus/metric_family.h>

#include <vector>

#include "daemon/telemetry/snapshot.h"

namespace kvtier::daemon {

// Every metric; docs/operating/metrics.md lists them. All label values come from enums, never from
// workers.
std::vector<prometheus::MetricFamily> MetricsOf(const Snapshot& snapshot);

}  // namespace kvtier::daemon
