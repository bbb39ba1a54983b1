// Whatever the index's rows say, the core recovers within its budget and can evict it all again.
#include "daemon/cache/cache.h"
#include "storage/ssd/checksum.h"
#include "storage/ssd/index_rows.h"
#include "tests/fuzz/input.h"

namespace kvtier::daemon {
namespace {

// Seals the record as the index would, or no change would get past its checksum.
void OfferNamespace(FuzzInput& input, const RecordFilters& filters, NamespaceRow row) {
  std::string bytes = EncodeNamespace(
      {.digest = {input.Byte()}, .model = "m", .shape = {Tokens(1), {{}, {HitRule::kSnapshot}}}});
  bytes.resize(bytes.size() - sizeof(uint64_t) - input.Byte() / 224);
  for (int changes = input.Byte() % 3; changes > 0; --changes) {
    char& byte = bytes[input.Byte() % bytes.size()];
    byte = static_cast<char>(input.Byte());
  }
  if (const auto record = DecodeNamespace(row, WithChecksum(bytes)))
    filters.offer_namespace(*record);
}

SegmentRecord NextRow(FuzzInput& input, int64_t row) {
  const size_t key_bytes = input.Byte() < 250 ? 1 : input.Byte();
  SegmentRecord record{SegmentRow{row},
                       NamespaceRow{1 + input.Byte() % 2},
                       std::string(input.Text(key_bytes)),
                       std::string(input.Text(input.Byte() % 2 * key_bytes)),
                       static_cast<uint32_t>(input.Number() % 3),
                       Bytes(input.Number())};
  record.pinned = input.Byte() > 200;
  record.usage = {UnixTime(input.Number()), static_cast<uint32_t>(input.Number())};
  record.extents = input.Byte() < 200
                       ? ExtentList{{kPageSize * input.Number(), Padded(record.size)}}
                       : DecodeExtents(input.Text(input.Byte() % 40)).value_or(ExtentList());
  return record;
}

void Check(FuzzInput input) {
  const CacheConfig config = CacheConfig::For(KiB(64), {StoreSize::For(KiB(512), MiB(1))});
  CacheConfig chosen = config;
  chosen.policy.kind = static_cast<PolicyKind>(input.Byte() % 2);
  Cache cache(chosen);
  KVTIER_INVARIANT(cache
                       .Recover(0,
                                [&](const RecordFilters& filters) {
                                  for (const int64_t row : {1, 2})
                                    OfferNamespace(input, filters, NamespaceRow{row});
                                  for (int64_t row = 3; !input.empty(); ++row) {
                                    if (const SegmentRecord record = NextRow(input, row);
                                        IsWellFormed(record))
                                      filters.keep_segment(record);
                                  }
                                  return absl::OkStatus();
                                })
                       .ok());
  KVTIER_INVARIANT(cache.Status().used[Tier::kSsd] <= config.stores[0].data);
  for (const Chore chore : {Chore::kUnpin, Chore::kEvictDown}) {
    for (Sweep sweep{chore}; cache.Continue(sweep);) {
    }
  }
  KVTIER_INVARIANT(cache.Status().entries == 0);
}

}  // namespace
}  // namespace kvtier::daemon

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  kvtier::daemon::Check({data, size});
  return 0;
}
