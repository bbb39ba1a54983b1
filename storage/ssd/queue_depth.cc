#include "storage/ssd/queue_depth.h"

#include <fmt/format.h>
#include <sys/sysmacros.h>

#include <fstream>
#include <set>

#include "storage/ssd/io_backend.h"

namespace kvtier {
namespace {

namespace fs = std::filesystem;

std::set<fs::path> DrivesBeneath(const fs::path& top) {
  std::set<fs::path> drives;
  for (std::vector<fs::path> pending = {top}; !pending.empty();) {
    std::error_code error;
    fs::path device = fs::canonical(pending.back(), error);
    pending.pop_back();
    if (error) continue;
    if (fs::exists(device / "partition", error)) device = device.parent_path();
    const size_t before = pending.size();
    for (fs::directory_iterator next(device / "slaves", error); next != fs::directory_iterator();
         next.increment(error))
      pending.push_back(next->path());
    if (pending.size() == before) drives.insert(device);
  }
  return drives;
}

}  // namespace

QueueDepth QueueDepthOf(dev_t file_system, const fs::path& sysfs) {
  const std::set<fs::path> drives = DrivesBeneath(
      sysfs / "dev/block" / fmt::format("{}:{}", major(file_system), minor(file_system)));
  const QueueDepth usual;
  if (drives.empty()) return usual;
  size_t calls = 0;
  for (const fs::path& drive : drives) {
    size_t requests = 0;
    std::ifstream(drive / "queue/nr_requests") >> requests;
    calls += requests == 0 ? usual.calls : requests;
  }
  return {std::min(calls, kIoDepth / 2), usual.bytes * drives.size()};
}

}  // namespace kvtier
