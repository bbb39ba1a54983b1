#include "storage/generations.h"

#include "storage/ssd/index_records.h"
#include "tests/support/checks.h"

namespace kvtier {
namespace {

std::chrono::system_clock::time_point At(int64_t seconds) {
  return std::chrono::system_clock::time_point(std::chrono::seconds(seconds));
}

TEST_CASE("a generation rises with every raise whatever the clock says") {
  Generations generations;
  uint64_t last = 0;
  for (const int64_t now : {100L, 100L, 50L, -5L, 5'000'000'000L, 5'000'000'000L}) {
    generations.Raise("m", kOneInvalidation, At(now));
    CHECK(std::exchange(last, generations.Of("m")) < generations.Of("m"));
    CHECK(last == InvalidationsIn(last));
  }
  CHECK(generations.Of("other") == 0);
}

TEST_CASE("a clear of all raises every model and keeps only the invalidated ones listed") {
  Generations generations;
  generations.Raise("invalidated", kOneInvalidation, At(10));
  for (int i = 0; i < 5; ++i) generations.Raise("cleared", kOneClear, At(10));
  const uint64_t cleared = generations.Of("cleared");
  generations.Raise("", kOneClear, At(10));
  CHECK(generations.Of("cleared") > cleared);
  CHECK(generations.Of("other") == generations.Of("cleared"));
  CHECK(generations.Of("invalidated") == generations.Of("other") + 10);
  CHECK(generations.Encode().size() == 8 + 40);
}

TEST_CASE("a later raise survives a merge with a copy that has seen more earlier ones") {
  Generations earlier;
  for (int i = 0; i < 3; ++i) earlier.Raise("m", kOneInvalidation, At(10));
  earlier.Raise("", kOneClear, At(10));
  Generations later;
  later.Raise("m", kOneInvalidation, At(20));
  CHECK(later.Merge(earlier));
  CHECK(later.Of("m") == 10 * kOneClear + 20);
  CHECK(later.Of("other") == 10 * kOneClear);
  CHECK_FALSE(later.Merge(earlier));
  CHECK(Generations::Decode(later.Encode()) == later);
}

TEST_CASE("the latest generations are those that were raised last") {
  Generations generations;
  for (int i = 1; i <= 10; ++i)
    generations.Raise(std::to_string(i), i % 2 == 0 ? kOneClear : kOneInvalidation, At(i));
  const Generations latest = generations.Latest(3);
  for (int i = 1; i <= 10; ++i)
    CHECK(latest.Of(std::to_string(i)) == (i > 7 ? generations.Of(std::to_string(i)) : 0));
}

TEST_CASE("a tenant's clear changes only that tenant's generations, whatever the clocks say") {
  Generations ahead;
  ahead.Raise("m", kOneClear, At(50));
  Generations behind;
  behind.ClearTenant("a", "", At(10));
  behind.ClearTenant("b", "n", At(10));
  Generations merged = Generations::Decode(ahead.Encode()).value();
  REQUIRE(merged.Merge(Generations::Decode(behind.Latest(2).Encode()).value()));
  CHECK(merged.Of("m", "a") != ahead.Of("m", "a"));
  CHECK(merged.Of("n", "b") != ahead.Of("n", "b"));
  CHECK(merged.Of("m", "b") == ahead.Of("m", "b"));
  CHECK(merged.Of("m", std::nullopt) != ahead.Of("m", std::nullopt));
  CHECK(InvalidationsIn(merged.Of("m", "a")) == 0);
  CHECK(merged.TenantClears() > ahead.TenantClears());
}

}  // namespace
}  // namespace kvtier
