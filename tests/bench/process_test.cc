#include "bench/harness/process.h"

#include <csignal>

#include "tests/support/checks.h"

namespace kvtier::testing {
namespace {

using bench::Process;

TEST_CASE("a child that fails gives its exit code and its last words") {
  Process child = Must(Process::Start({"/bin/sh", "-c", "echo first >&2; echo last >&2; exit 7"}));
  CHECK(child.Wait() == 7);
  CHECK(child.LastErrorLine() == "last");
}

TEST_CASE("a child that does not end in time is killed and reported as stuck") {
  Process child = Must(Process::Start({"/bin/sleep", "600"}));
  CHECK(child.Wait(std::chrono::milliseconds(20)) == Process::kStuck);
  CHECK(kill(child.pid(), 0) == -1);
}

}  // namespace
}  // namespace kvtier::testing
