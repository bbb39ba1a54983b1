#include "storage/ssd/codec.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <random>

#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

using Pages = std::vector<std::byte>;

// bfloat16 of about the spread that KV has, or noise.
Pages Content(Bytes size, std::mt19937_64& random, bool floats = true) {
  std::vector<uint16_t> values(size.count() / 2);
  for (uint16_t& value : values) {
    const uint64_t bits = random();
    value = floats ? (bits & 0x807f) | (129 - std::countl_zero(bits | 1 << 16)) << 7 : bits;
  }
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

// A segment in shuffled extents, with a page that is not its own after each.
struct Scattered {
  static constexpr std::byte kForeign{0xee};

  Scattered(Bytes size, std::mt19937_64& random) {
    Bytes end;
    for (Bytes left = size; left > Bytes(0); left -= extents.back().size) {
      extents.push_back({end, std::min(left, kPageSize * (1 + random() % 90))});
      end = extents.back().end() + kPageSize;
    }
    std::ranges::shuffle(extents, random);
    memory.assign(end.count(), kForeign);
  }

  void PutAtEnd(std::span<const std::byte> bytes) {
    for (const Extent& piece :
         PartOf(extents, TotalSize(extents) - Bytes(bytes.size()), Bytes(bytes.size()))) {
      std::memcpy(&memory[piece.offset.count()], bytes.data(), piece.size.count());
      bytes = bytes.subspan(piece.size.count());
    }
  }

  absl::Status Decode(const Pages& encoded) {
    PutAtEnd(encoded);
    return kvtier::Decode(memory.data(), extents, Bytes(encoded.size()), [] {});
  }

  std::optional<Pages> Encode() const {
    const auto encoded = kvtier::Encode(memory.data(), extents, [] {});
    if (!encoded) return std::nullopt;
    return Pages(encoded->data.get(), encoded->data.get() + encoded->size.count());
  }

  ExtentList extents;
  Pages memory;
};

TEST_CASE("an encoded segment decodes in place to the same bytes, wherever its noise lies") {
  std::mt19937_64 random(GENERATE(range(0, 24)));
  const Bytes size = kPageSize * (16 + random() % 300);
  Pages content = Content(size, random);
  // Planes that do not shrink, first or last, are where the output comes closest to the input.
  const Pages noise = Content(size / 2, random, /*floats=*/false);
  std::memcpy(&content[random() % 3 * size.count() / 4], noise.data(), noise.size());
  Scattered source(size, random);
  source.PutAtEnd(content);
  const std::optional<Pages> encoded = source.Encode();
  REQUIRE(encoded);
  CHECK(Bytes(encoded->size()) % kPageSize == Bytes(0));
  CHECK(Bytes(encoded->size()) <= size - size / 16);

  Scattered target(size, random);
  Scattered expected = target;
  expected.PutAtEnd(content);
  Must(target.Decode(*encoded));
  CHECK((target.memory == expected.memory));
}

TEST_CASE("noise and single pages are left unencoded") {
  std::mt19937_64 random(1);
  Scattered noise(KiB(600), random);
  noise.PutAtEnd(Content(KiB(600), random, /*floats=*/false));
  CHECK_FALSE(noise.Encode());
  CHECK_FALSE(Scattered(kPageSize, random).Encode());
}

TEST_CASE("a damaged encoding touches no page but the segment's own") {
  std::mt19937_64 random(1);
  const Pages content = Content(KiB(520), random);
  Scattered segment(KiB(520), random);
  segment.PutAtEnd(content);
  const Pages before = segment.memory;
  const Pages encoded = segment.Encode().value_or(Pages());
  REQUIRE(!encoded.empty());
  size_t refused = 0;
  for (int round = 0; round < 200; ++round) {
    Pages damaged = encoded;
    damaged[random() % (round % 2 == 0 ? 24 : damaged.size())] ^= std::byte(1 << random() % 8);
    if (round % 10 == 0) damaged.resize(kPageSize.count() * (1 + random() % 129));
    refused += absl::IsDataLoss(segment.Decode(damaged)) ? 1 : 0;
    segment.PutAtEnd(content);
    REQUIRE((segment.memory == before));
  }
  CHECK(refused >= 100);
}

TEST_CASE("an encoding written by hand from the documented format decodes") {
  // 8 KiB of the pair 11 22. Each plane is a zstd frame of one run-length block.
  const auto frame = [](uint8_t value) {
    return std::vector<uint8_t>{0x28, 0xb5, 0x2f, 0xfd, 0x60, 0x00, 0x0f, 0x03, 0x80, 0x00, value};
  };
  Pages encoded(4096);
  encoded[0] = encoded[4] = std::byte{11};
  std::memcpy(&encoded[4096 - 22], frame(0x11).data(), 11);
  std::memcpy(&encoded[4096 - 11], frame(0x22).data(), 11);
  Pages memory(4096);
  memory.insert(memory.end(), encoded.begin(), encoded.end());
  Must(Decode(memory.data(), {{Bytes(0), KiB(8)}}, KiB(4), [] {}));
  const std::vector<uint16_t> expected(4096, 0x2211);
  CHECK(std::memcmp(memory.data(), expected.data(), memory.size()) == 0);
}

// Segments that end within a page, and together are larger than the SSD tier.
struct CodecRig : EmbeddedDaemon {
  static constexpr uint32_t kLength = 32;
  static constexpr Bytes kSegment = KiB(288) - Bytes(101);

  CodecRig() : EmbeddedDaemon(MiB(16), MiB(9)) {
    config.ssd.codec = SsdCodec::kZstd;
    Restart();
    std::ranges::copy(content, worker.memory.bytes().begin());
    REQUIRE(worker.client.Publish(worker.space, keys, worker.Place(0, kLength))
                .Wait()
                .Count(Outcome::kStored) == kLength);
    Must(admin().Flush());
  }

  // After a restart. Fails the test unless the bytes up to that length are right.
  uint32_t LengthRestored() {
    Restart();
    REQUIRE(Eventually([&] { return worker.client.Probe(worker.space, keys).status.ok(); }));
    std::ranges::fill(worker.memory.bytes(), std::byte{0});
    const Lease lease = worker.client.Acquire(worker.space, keys);
    const LoadResult loaded = worker.client.Load(lease, worker.Place(0, lease.hit().length)).Wait();
    const uint32_t length = loaded.valid_length;
    CHECK((length == 0 || loaded.timings[Phase::kDecode]));
    CHECK(std::memcmp(worker.memory.bytes().data(), content.data(), (kSegment * length).count()) ==
          0);
    return length;
  }

  uint64_t DataWritten() const {
    const v1::StatusReply status = Status();
    return TierIn(status, Tier::kSsd).written_bytes() - status.ssd().index_written_bytes();
  }

  std::mt19937_64 random{1};
  const Pages content = Content(kSegment * kLength, random);
  const KeyChain keys = ChainNamed(1, kLength);
  TestWorker worker{config.runtime_dir, kSegment, kLength};
};

TEST_CASE_METHOD(CodecRig,
                 "the codec fits more on the SSD, and it stays readable with the codec off") {
  CHECK(Bytes(DataWritten()) < kSegment * kLength * 3 / 4);
  CHECK(TierIn(Status(), Tier::kSsd).used_bytes() == DataWritten());
  config.ssd.codec = GENERATE(SsdCodec::kZstd, SsdCodec::kNone);
  CHECK(LengthRestored() == kLength);
  CHECK(DiskUsage(dir / "ssd") <= MiB(9));
}

TEST_CASE_METHOD(CodecRig, "damage to an encoded segment is a miss, in its table or its planes") {
  FlipByte(dir / "ssd/kvtier.data", GENERATE(Bytes(1), KiB(20), KiB(160)));
  CHECK(LengthRestored() == 0);
}

}  // namespace
}  // namespace kvtier
