#include <fcntl.h>
#include <sched.h>

#include <filesystem>
#include <future>

#include "base/posix.h"
#include "bench/harness/process.h"
#include "bench/harness/temp_dir.h"
#include "storage/ssd/io_backend.h"
#include "tests/support/checks.h"

namespace kvtier {
namespace {

// Some kernels see to this by themselves, but Debian 12's does not.
TEST_CASE("the kernel's I/O threads keep to the CPUs of the thread that opened the ring") {
  const bench::TempDir dir = Must(bench::TempDir::Create(""));
  // A write that must reach the disk before it returns is always given to such a thread.
  const UniqueFd file(open((dir / "data").c_str(), O_WRONLY | O_CREAT | O_DSYNC | O_CLOEXEC, 0600));
  const int cpu = sched_getcpu();
  const std::unique_ptr<IoBackend> backend = Must(std::async(std::launch::async, [&] {
                                                    cpu_set_t cpus{};
                                                    CPU_SET(cpu, &cpus);
                                                    sched_setaffinity(0, sizeof cpus, &cpus);
                                                    return MakeUringBackend();
                                                  }).get());

  std::string bytes = "some";
  std::promise<int64_t> written;
  std::future<int64_t> result = written.get_future();
  backend->Start({IoOp::kWrite, file.get(), {}, {{bytes.data(), bytes.size()}}, [&](int64_t count) {
                    written.set_value(count);
                  }});
  REQUIRE(result.get() == 4);

  std::vector<std::string> allowed;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    const std::string status = thread.path() / "status";
    if (bench::ProcField(status, "Name").starts_with("iou-wrk"))
      allowed.push_back(bench::ProcField(status, "Cpus_allowed_list"));
  }
  CHECK(allowed == std::vector{std::to_string(cpu)});
}

}  // namespace
}  // namespace kvtier
