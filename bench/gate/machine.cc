#include "bench/gate/machine.h"

#include <fcntl.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <map>
#include <sstream>
#include <vector>

#include "base/errors.h"
#include "base/size_text.h"
#include "bench/harness/process.h"

namespace kvtier::bench::gate {
namespace {

cpu_set_t AllowedCpus() {
  cpu_set_t cpus{};
  sched_getaffinity(0, sizeof(cpus), &cpus);
  return cpus;
}

// The `allowed` CPUs, starting with the one that has served the fewest interrupts of devices. Among
// equals, the highest number is first.
std::vector<int> QuietestFirst(const cpu_set_t& allowed) {
  std::ifstream file("/proc/interrupts");
  std::string line;
  std::getline(file, line);
  std::vector<int> columns;
  std::istringstream names(line);
  for (std::string name; names >> name;) columns.push_back(std::stoi(name.substr(strlen("CPU"))));
  std::map<int, uint64_t> interrupts;
  while (std::getline(file, line)) {
    std::istringstream fields(line);
    // A device's line starts with a number, and the kernel's own lines with a name.
    uint64_t count = 0;
    if (char colon = 0; !(fields >> count >> colon)) continue;
    for (const int cpu : columns) interrupts[cpu] += fields >> count ? count : 0;
  }
  std::vector<int> cpus;
  for (int cpu = CPU_SETSIZE; cpu-- > 0;) {
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
  }
  std::ranges::stable_sort(cpus, {}, [&](int cpu) { return interrupts[cpu]; });
  return cpus;
}

}  // namespace

CpuSplit CpuSplit::Of(uint64_t engine_cpus) {
  CpuSplit split{.engine = AllowedCpus(), .rest = AllowedCpus()};
  if (engine_cpus == 0 || engine_cpus >= static_cast<uint64_t>(CPU_COUNT(&split.rest)))
    return split;
  CPU_ZERO(&split.engine);
  for (const int cpu : QuietestFirst(split.rest)) {
    if (split.engine_cpus == engine_cpus) break;
    CPU_CLR(cpu, &split.rest);
    CPU_SET(cpu, &split.engine);
    ++split.engine_cpus;
  }
  return split;
}

CpuScope::CpuScope(const cpu_set_t& cpus) : before_(AllowedCpus()) {
  sched_setaffinity(0, sizeof(cpus), &cpus);
}

CpuScope::~CpuScope() { sched_setaffinity(0, sizeof(before_), &before_); }

std::string DescribeMachine(const CpuSplit& cpus) {
  utsname system{};
  uname(&system);
  const std::string processor = ProcField("/proc/cpuinfo", "model name");
  return fmt::format(
      "{}, {} CPUs ({} kept for the engine), {} of memory, {} {}",
      processor.empty() ? system.machine : processor, CPU_COUNT(&cpus.rest) + cpus.engine_cpus,
      cpus.engine_cpus, FormatSize(InstalledMemory()), system.sysname,
      std::string_view(system.release).substr(0, std::string_view(system.release).find('-')));
}

Bytes AvailableMemory() {
  const uint64_t kibibytes =
      std::strtoull(ProcField("/proc/meminfo", "MemAvailable").c_str(), nullptr, 10);
  Bytes available = kibibytes == 0 ? InstalledMemory() : KiB(kibibytes);
  if (uint64_t limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit)
    available = std::min(available, Bytes(limit));
  return available;
}

absl::StatusOr<std::string> ReadWholeFile(const std::string& path) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) return SystemError(errno, "cannot open {}", path);
  std::string content;
  std::array<char, 65536> buffer;
  while (const ssize_t count = read(file.get(), buffer.data(), buffer.size())) {
    if (count < 0) return SystemError(errno, "cannot read {}", path);
    content.append(buffer.data(), count);
  }
  return content;
}

}  // namespace kvtier::bench::gate
