#include "daemon/remote/object_format.h"

#include <fmt/format.h>

#include "base/binary.h"
#include "base/limits.h"
#include "base/sha256.h"
#include "storage/ssd/checksum.h"

namespace kvtier::daemon {
namespace {

constexpr std::string_view kObjectMagic = "KVTOBJ1\n";

}  // namespace

std::string HexOfDigest(const Digest& digest, size_t bytes) {
  return fmt::format("{:02x}", fmt::join(digest.begin(), digest.begin() + bytes, ""));
}

std::string FolderOfObjects(std::string_view tenant, std::string_view model) {
  FieldHasher hasher;
  std::string folder =
      "v1/segments/" + HexOfDigest(hasher.Add("remote tenant", tenant).Finish(), 12) + "/";
  if (model.empty()) return folder;
  return folder + HexOfDigest(hasher.Add("model", model).Finish(), 8) + "/";
}

ObjectId::ObjectId(const NamespaceRecord& space, std::string_view key, uint32_t slot)
    : space_(space),
      key_(key),
      slot_(slot),
      digest_(FieldHasher()
                  .Add("remote namespace", AsText(space.digest))
                  .Add("generation", space.generation)
                  .Add("key", key)
                  .Add("slot", slot)
                  .Finish()) {}

std::string ObjectId::Name() const {
  return FolderOfObjects(space_.tenant.value_or(""), space_.model) + HexOfDigest(digest_, 16);
}

uint64_t ObjectId::Checksum(std::string_view note, Bytes size, const std::byte* base,
                            const ExtentList& extents) const {
  return SegmentChecksum(note,
                         {.space = space_.digest,
                          .generation = space_.generation,
                          .key = std::string(key_),
                          .slot = slot_,
                          .size = size},
                         base, extents);
}

// The header has a checksum of its own, because RAM is claimed by its size before the rest is read.
std::string ObjectId::Encode(const ObjectHeader& header) const {
  std::string bytes(kObjectMagic);
  AppendBinary(bytes, digest_);
  AppendBinary(bytes, header.size.count());
  AppendBinary(bytes, header.note_bytes);
  AppendBinary(bytes, header.checksum);
  return WithChecksum(std::move(bytes));
}

absl::StatusOr<ObjectHeader> ObjectId::Decode(std::string_view bytes) const {
  if (!StripChecksum(bytes) || !bytes.starts_with(kObjectMagic))
    return absl::DataLossError("an object's header is damaged");
  bytes.remove_prefix(kObjectMagic.size());
  Digest digest{};
  uint64_t size = 0;
  ObjectHeader header;
  if (!ConsumeBinary(bytes, digest) || !ConsumeBinary(bytes, size) ||
      !ConsumeBinary(bytes, header.note_bytes) || !ConsumeBinary(bytes, header.checksum) ||
      digest != digest_ || size == 0 || Bytes(size) > kMaxSegmentBytes ||
      header.note_bytes > kMaxNoteBytes)
    return absl::DataLossError("an object's header is not that of its name");
  header.size = Bytes(size);
  return header;
}

}  // namespace kvtier::daemon
