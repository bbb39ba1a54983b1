#pragma once

#include <cstdint>
#include <istream>

namespace kvtier::bench {

// The time of all CPUs since boot, and the part of it that was stolen: a hypervisor stops the CPUs
// of a virtual machine to cap it. That slows a benchmark, but shows in no process's CPU time.
struct CpuTicks {
  static CpuTicks Now();
  // From the first line of /proc/stat.
  static CpuTicks Parse(std::istream& stat);

  CpuTicks operator-(const CpuTicks& before) const {
    return {total - before.total, stolen - before.stolen};
  }
  CpuTicks& operator+=(const CpuTicks& more) {
    total += more.total;
    stolen += more.stolen;
    return *this;
  }
  double stolen_share() const {
    return total <= 0 ? 0 : static_cast<double>(stolen) / static_cast<double>(total);
  }

  int64_t total = 0;
  int64_t stolen = 0;
};

}  // namespace kvtier::bench
