#include "storage/extent_allocator.h"

#include <algorithm>
#include <random>

#include "tests/support/checks.h"

namespace kvtier {
namespace {

TEST_CASE("the allocator agrees with a map of pages and splits only when it must") {
  constexpr size_t kPages = 64;
  std::mt19937 random(GENERATE(1, 2, 3));
  ExtentAllocator allocator(kPageSize * kPages);
  std::string pages(kPages, '.');
  const auto mark = [&](const ExtentList& extents, char from, char to) {
    for (const Extent& extent : extents) {
      for (Bytes at = extent.offset; at < extent.end(); at += kPageSize)
        REQUIRE(std::exchange(pages.at(at / kPageSize), to) == from);
    }
  };
  std::vector<ExtentList> held;
  for (int step = 0; step < 1000; ++step) {
    if (!held.empty() && random() % 5 < 2) {
      std::swap(held[random() % held.size()], held.back());
      allocator.Free(held.back());
      mark(held.back(), '#', '.');
      held.pop_back();
      continue;
    }
    const size_t count = 1 + random() % 9;
    const std::optional<ExtentList> extents =
        allocator.Allocate(kPageSize * count - Bytes(random() % 100));
    REQUIRE(extents.has_value() ==
            (std::count(pages.begin(), pages.end(), '.') >= static_cast<long>(count)));
    if (!extents) continue;
    REQUIRE(TotalSize(*extents) == kPageSize * count);
    REQUIRE((extents->size() == 1) == (pages.find(std::string(count, '.')) != std::string::npos));
    mark(held.emplace_back(*extents), '.', '#');
  }
}

TEST_CASE("reserving extents takes all of them or none") {
  ExtentAllocator allocator(KiB(16));
  REQUIRE(allocator.Reserve({{KiB(4), KiB(4)}}));
  for (const Extent bad : {Extent{KiB(4), KiB(4)},
                           {KiB(0), KiB(8)},
                           {KiB(16), KiB(4)},
                           {Bytes(1), KiB(4)},
                           {KiB(8), Bytes(0)},
                           {KiB(8), Bytes(0) - KiB(4)}}) {
    CHECK_FALSE(allocator.Reserve({{KiB(12), KiB(4)}, bad}));
    CHECK(allocator.free() == KiB(12));
  }
}

}  // namespace
}  // namespace kvtier
