// Whatever passes the bounds checks must copy within the buffers, and exactly its size.
#include "storage/copy/geometry.h"
#include "tests/fuzz/input.h"

namespace kvtier {
namespace {

void Check(FuzzInput input) {
  std::vector<Bytes> sizes(1 + input.Byte() % 3);
  for (Bytes& size : sizes) size = Bytes(input.Number() % GiB(1024).count()) * (1 + input.Byte());
  Layout layout{static_cast<uint32_t>(input.Number())};
  layout.planes.resize(input.Byte() % 4);
  for (Plane& plane : layout.planes) {
    plane = {input.Byte() % 4U, Bytes(input.Number()), Bytes(input.Number()),
             Bytes(input.Number())};
    plane.repeats.resize(input.Byte() % 6);
    for (Stride& repeat : plane.repeats) repeat = {input.Number(), Bytes(input.Number())};
  }
  const absl::StatusOr<Geometry> geometry = Geometry::Create(layout, sizes);
  if (!geometry.ok()) return;

  Footprint footprint{std::vector<uint32_t>(input.Byte() % 4),
                      std::vector<Range>(input.Byte() % 3)};
  for (uint32_t& block : footprint.blocks) block = input.Number();
  for (Range& range : footprint.ranges)
    range = {input.Byte() % 4U, Bytes(input.Number()), Bytes(input.Number())};
  const absl::StatusOr<Bytes> size = geometry->Measure(footprint);
  if (!size.ok() || *size == Bytes(0)) return;
  const Bytes offset = Bytes(input.Number()) % *size;
  const Extent part{offset, std::min(*size - offset, KiB(2))};
  Bytes copied;
  geometry->ForEachCopy(
      footprint, {{Bytes(0), Padded(*size)}}, part, [&](const Range& range, Bytes in_tier) {
        const Bytes buffer = sizes.at(range.buffer);
        KVTIER_INVARIANT(range.offset <= buffer && range.size <= buffer - range.offset);
        KVTIER_INVARIANT(in_tier == offset + copied);
        copied += range.size;
      });
  KVTIER_INVARIANT(copied == part.size);
}

}  // namespace
}  // namespace kvtier

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  kvtier::Check({data, size});
  return 0;
}
