#include <algorithm>
#include <numeric>
#include <random>

#include "storage/copy/geometry.h"
#include "storage/copy/host_copy.h"
#include "tests/support/checks.h"

namespace kvtier {
namespace {

TEST_CASE("every copy routine moves exactly the bytes asked for at any alignment") {
  std::vector<std::byte> source(KiB(64).count());
  for (size_t i = 0; i < source.size(); ++i) source[i] = static_cast<std::byte>(1 + i % 251);
  for (const CopyRoutine& routine : CopyRoutines()) {
    for (const size_t size : {0, 1, 63, 64, 65, 127, 128, 700, 16383, 16384, 16448, 32768, 60001}) {
      for (size_t to = 0; to < 70; ++to) {
        std::vector<std::byte> target(source.size());
        std::vector<std::byte> expected = target;
        std::copy_n(source.begin() + to % 7, size, expected.begin() + to);
        HostCopier(routine).Copy(target.data() + to, source.data() + to % 7, Bytes(size));
        if (target != expected)
          FAIL(routine.name << " miscopies " << size << " bytes to offset " << to);
      }
    }
  }
  CHECK(CopyRoutines().back().name == "memcpy");
}

using Address = std::pair<uint32_t, uint64_t>;

// The definition in layout.h, one byte at a time.
std::vector<Address> AddressesOf(const Layout& layout, const std::vector<uint32_t>& blocks) {
  std::vector<Address> addresses;
  for (const Plane& plane : layout.planes) {
    for (const uint32_t block : blocks) {
      std::vector<Bytes> starts = {plane.offset + plane.block_stride * block};
      for (const Stride& repeat : plane.repeats) {
        for (const Bytes start : std::exchange(starts, {})) {
          for (uint64_t i = 0; i < repeat.count; ++i) starts.push_back(start + repeat.stride * i);
        }
      }
      for (const Bytes start : starts) {
        for (uint64_t i = 0; i < plane.run.count(); ++i)
          addresses.emplace_back(plane.buffer, start.count() + i);
      }
    }
  }
  return addresses;
}

TEST_CASE("any part of a segment maps to the addresses that its layout defines") {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    Layout layout{.block_count = 6};
    for (size_t planes = 1 + random() % 3; planes > 0; --planes) {
      const Bytes run(1 + random() % 4);
      Plane& plane = layout.planes.emplace_back(Plane{
          static_cast<uint32_t>(random() % 2), Bytes(random() % 9), run * (1 + random() % 5), run});
      for (size_t repeats = random() % 3; repeats > 0; --repeats)
        plane.repeats.push_back({1 + random() % 3, run * (1 + random() % 3)});
    }
    std::vector<uint32_t> blocks(1 + random() % 4);
    for (uint32_t& block : blocks) block = random() % layout.block_count;
    const std::vector<Address> all = AddressesOf(layout, blocks);
    const Geometry geometry = Must(Geometry::Create(layout, {KiB(1), KiB(1)}));

    Footprint footprint{.blocks = blocks};
    if (round % 3 == 0) {
      footprint = {};
      for (const auto& [buffer, offset] : all)
        footprint.ranges.push_back({buffer, Bytes(offset), Bytes(1)});
    }
    REQUIRE(Must(geometry.Measure(footprint)) == Bytes(all.size()));
    const size_t from = random() % all.size();
    const size_t size = 1 + random() % (all.size() - from);
    const size_t split = 1 + random() % all.size();
    std::vector<Address> visited;
    geometry.ForEachCopy(
        footprint, {{KiB(8), Bytes(split)}, {Bytes(0), KiB(8)}}, {Bytes(from), Bytes(size)},
        [&](const Range& range, Bytes in_tier) {
          const size_t at = from + visited.size();
          REQUIRE(in_tier == (at < split ? KiB(8) + Bytes(at) : Bytes(at - split)));
          REQUIRE((at >= split || at + range.size.count() <= split));
          for (uint64_t i = 0; i < range.size.count(); ++i)
            visited.emplace_back(range.buffer, range.offset.count() + i);
        });
    REQUIRE(visited == std::vector(all.begin() + from, all.begin() + from + size));
  }
}

TEST_CASE("neighbouring blocks become one copy") {
  const Geometry geometry = Must(
      Geometry::Create({8, {{0, Bytes(0), Bytes(64), Bytes(16), {{4, Bytes(16)}}}}}, {KiB(1)}));
  std::vector<Range> copies;
  geometry.ForEachCopy({.blocks = {2, 3, 4, 0}}, {{Bytes(0), KiB(4)}}, {Bytes(0), Bytes(256)},
                       [&](const Range& range, Bytes) { copies.push_back(range); });
  CHECK(copies == std::vector<Range>{{0, Bytes(128), Bytes(192)}, {0, Bytes(0), Bytes(64)}});
}

TEST_CASE("nothing outside a region passes the bounds checks even by wrapping around") {
  const Bytes huge(UINT64_MAX - 7);
  const auto create = [](const Plane& plane) {
    return Geometry::Create({4, {plane}}, {Bytes(64)}).status();
  };
  CHECK(create({0, Bytes(0), Bytes(16), Bytes(16)}).ok());
  CHECK_THAT(create({0, Bytes(1), Bytes(16), Bytes(16)}),
             IsError(Code::kOutOfRange, "layout.planes[0]", "block 3", "65"));
  CHECK_THAT(create({0, huge, Bytes(16), Bytes(16)}), IsError(Code::kOutOfRange, "outside"));
  CHECK_THAT(create({0, Bytes(0), huge, Bytes(16)}), IsError(Code::kOutOfRange, "outside"));
  CHECK_THAT(create({0, Bytes(0), Bytes(16), Bytes(8), {{2, huge}}}),
             IsError(Code::kOutOfRange, "outside"));
  CHECK_THAT(create({0, Bytes(0), Bytes(16), Bytes(8), {{uint64_t{1} << 61, Bytes(8)}}}),
             IsError(Code::kInvalidArgument, "larger"));
  CHECK_THAT(create({0, Bytes(0), Bytes(8), Bytes(16)}),
             IsError(Code::kInvalidArgument, "overlap"));
  CHECK_THAT(create({0, Bytes(0), Bytes(16), Bytes(0)}), IsError(Code::kInvalidArgument, "empty"));
  CHECK_THAT(create({1, Bytes(0), Bytes(16), Bytes(16)}),
             IsError(Code::kInvalidArgument, "buffer is 1"));

  const Geometry geometry =
      Must(Geometry::Create({4, {{0, Bytes(0), Bytes(16), Bytes(16)}}}, {Bytes(64)}));
  CHECK_THAT(geometry.Measure({.blocks = {4}}).status(), IsError(Code::kOutOfRange, "block 4"));
  CHECK_THAT(geometry.Measure({.ranges = {{0, Bytes(16), huge}}}).status(),
             IsError(Code::kOutOfRange, "ranges[0]"));
  CHECK_THAT(geometry.Measure({.ranges = {{0, huge, Bytes(16)}}}).status(),
             IsError(Code::kOutOfRange, "ranges[0]"));
  CHECK_THAT(geometry.Measure({}).status(), IsError(Code::kInvalidArgument, "empty"));
}

}  // namespace
}  // namespace kvtier
