#include "bench/harness/process.h"

#include <csignal>

#include "tests/support/checks.h"

namespace kvtier::testing {
namespace {

using bench::Process;

TEST_CASE("waiting for a child gives its exit code") {
  CHECK(Must(Process::Start({"/bin/sh", "-c", "exit 7"})).Wait() == 7);
}

TEST_CASE("a child that does not end in time is killed and reported as stuck") {
  Process child = Must(Process::Start({"/bin/sleep", "600"}));
  CHECK(child.Wait(std::chrono::milliseconds(20)) == Process::kStuck);
  CHECK(kill(child.pid(), 0) == -1);
}

}  // namespace
}  // namespace kvtier::testing
