#include "base/thread_pool.h"

#include <catch2/catch.hpp>
#include <future>
#include <latch>

namespace kvtier {
namespace {

using Priority = ThreadPool::Priority;

TEST_CASE("a long task gives way to more urgent tasks, and to no others") {
  ThreadPool pool("test", 1);
  std::string order;
  pool.Post(
      [&] {
        pool.Post([&] { order += "later "; }, Priority::kPublish);
        pool.Post([&] { order += "urgent "; }, Priority::kRestore);
        pool.GiveWay(Priority::kPublish);
        order += "long ";
      },
      Priority::kPublish);
  pool.Join();
  CHECK(order == "urgent long later ");
}

TEST_CASE("background tasks leave half of the threads to a restore, and all run in the end") {
  constexpr int kTasks = 6;
  ThreadPool pool("test", 4);
  std::latch half_busy(2);
  std::latch may_finish(1);
  std::atomic<int> started = 0;
  for (int task = 0; task < kTasks; ++task) {
    pool.Post(
        [&] {
          if (++started <= 2) half_busy.count_down();
          may_finish.wait();
        },
        Priority::kBackground);
  }
  half_busy.wait();
  std::promise<int> started_before_restore;
  pool.Post([&] { started_before_restore.set_value(started); });
  std::future<int> restore = started_before_restore.get_future();
  CHECK(restore.wait_for(std::chrono::seconds(30)) == std::future_status::ready);
  may_finish.count_down();
  pool.Join();
  CHECK(restore.get() == 2);
  CHECK(started == kTasks);
}

}  // namespace
}  // namespace kvtier
