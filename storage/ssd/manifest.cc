#include "storage/ssd/manifest.h"

#include "base/binary.h"
#include "base/errors.h"
#include "storage/small_file.h"
#include "storage/ssd/checksum.h"

namespace kvtier {
namespace {

constexpr std::string_view kMagic = "KVTIER\r\n";
constexpr const char* kFileName = "kvtier.manifest";

std::string Encode(const Manifest& manifest) {
  std::string bytes(kMagic);
  AppendBinary(bytes, kFormatVersion);
  bytes += manifest.store_id;
  AppendBinary(bytes, manifest.directory_number);
  AppendBinary(bytes, manifest.directory_count);
  return WithChecksum(bytes + manifest.generations.Encode());
}

std::optional<Manifest> DecodeBody(std::string_view bytes, uint32_t version) {
  Manifest manifest{.version = version};
  std::array<char, kStoreIdBytes> store_id{};
  if (!ConsumeBinary(bytes, store_id) || !ConsumeBinary(bytes, manifest.directory_number) ||
      !ConsumeBinary(bytes, manifest.directory_count)) {
    return std::nullopt;
  }
  std::optional<Generations> generations = Generations::Decode(bytes);
  if (!generations) return std::nullopt;
  manifest.store_id.assign(store_id.data(), store_id.size());
  manifest.generations = *std::move(generations);
  return manifest;
}

}  // namespace

absl::StatusOr<std::optional<Manifest>> ReadManifest(const std::filesystem::path& directory) {
  KVTIER_ASSIGN_OR_RETURN(const std::optional<std::string> content,
                          ReadSmallFile(directory / kFileName));
  if (!content) return std::nullopt;
  std::string_view bytes = *content;
  if (!StripChecksum(bytes) || !bytes.starts_with(kMagic)) return std::nullopt;
  bytes.remove_prefix(kMagic.size());
  uint32_t version = 0;
  if (!ConsumeBinary(bytes, version)) return std::nullopt;
  if (version > kFormatVersion) {
    return Error(Code::kFailedPrecondition,
                 "{} holds format {}, and this kvtierd reads up to {}; upgrade it or choose "
                 "another --ssd-dir",
                 directory.string(), version, kFormatVersion);
  }
  return DecodeBody(bytes, version);
}

absl::Status WriteManifest(const std::filesystem::path& directory, const Manifest& manifest) {
  return ReplaceSmallFile(directory / kFileName, Encode(manifest));
}

}  // namespace kvtier
