#include "bench/gate/machine.h"

#include <fcntl.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <array>
#include <fstream>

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

}  // namespace

CpuSplit CpuSplit::Of(uint64_t engine_cpus) {
  CpuSplit split{.engine = AllowedCpus(), .rest = AllowedCpus()};
  if (engine_cpus == 0 || engine_cpus >= static_cast<uint64_t>(CPU_COUNT(&split.rest)))
    return split;
  CPU_ZERO(&split.engine);
  for (int cpu = CPU_SETSIZE - 1; split.engine_cpus < engine_cpus; --cpu) {
    if (!CPU_ISSET(cpu, &split.rest)) continue;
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
