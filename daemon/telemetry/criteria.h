#pragma once

#include "kvtier/units.h"

namespace kvtier::daemon {

// The limits that `kvtier check` and the goodput metrics apply. settings.cc holds the defaults.
struct Criteria {
  Duration window{};
  Duration ssd_write_p95{};
  Duration ssd_read_p95{};
  Duration ram_p95{};
  Duration gpu_p95{};
  double hit_rate = 0;
  Duration good_ttft{};
  Duration good_tpot{};
  bool has_remote = false;  // The next two apply only with a shared store.
  Duration remote_read_p95{};
  Duration remote_write_p95{};
};

}  // namespace kvtier::daemon
