#include "base/fair_queue.h"

#include "tests/support/checks.h"

namespace kvtier {
namespace {

TEST_CASE("busy flows share a queue by weight, each in its own order") {
  FairQueue<int> queue;
  for (int item = 1; item <= 400; ++item) {
    queue.Push(item, {{0, 1}, MiB(1)});
    queue.Push(-item, {{1, 3}, MiB(1)});
  }
  int light = 0;
  int heavy = 0;
  while (light + heavy < 400) {
    const int item = queue.Pop();
    REQUIRE(item == (item > 0 ? ++light : -++heavy));
  }
  CHECK(std::abs(heavy - 300) <= 3);
}

TEST_CASE("a quiet flow's burst overtakes a backlog, as far as its credit goes") {
  FairQueue<bool, 2> queue;
  for (int i = 0; i < 2000; ++i) queue.Push(false, {{0}, MiB(1)});
  for (int i = 0; i < 1000; ++i) queue.Pop();
  for (int i = 0; i < 1000; ++i) queue.Push(true, {{1}, MiB(1)}, /*rank=*/1);
  Bytes overtaken;
  while (queue.Pop()) overtaken += MiB(1);
  CHECK(overtaken >= decltype(queue)::kCredit / 10 * 9);
  CHECK(overtaken <= decltype(queue)::kCredit);
}

}  // namespace
}  // namespace kvtier
