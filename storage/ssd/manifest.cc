#include "storage/ssd/manifest.h"

#include <fcntl.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "base/binary.h"
#include "base/errors.h"
#include "base/posix.h"
#include "base/sha256.h"
#include "storage/ssd/checksum.h"

namespace kvtier {
namespace {

constexpr std::string_view kMagic = "KVTIER\r\n";
constexpr const char* kFileName = "kvtier.manifest";

// Two copies of the file fit in what the budget keeps for each directory.
constexpr size_t kMostModels = 600;

std::string Encode(const Manifest& manifest) {
  std::string bytes(kMagic);
  AppendBinary(bytes, kFormatVersion);
  bytes += manifest.store_id;
  AppendBinary(bytes, manifest.directory_number);
  AppendBinary(bytes, manifest.directory_count);
  AppendBinary(bytes, manifest.default_generation);
  for (const auto& [model, generation] : manifest.generations) {
    AppendBinary(bytes, model);
    AppendBinary(bytes, generation);
  }
  return WithChecksum(std::move(bytes));
}

std::optional<Manifest> DecodeBody(std::string_view bytes) {
  Manifest manifest;
  std::array<char, kStoreIdBytes> store_id{};
  if (!ConsumeBinary(bytes, store_id) || !ConsumeBinary(bytes, manifest.directory_number) ||
      !ConsumeBinary(bytes, manifest.directory_count) ||
      !ConsumeBinary(bytes, manifest.default_generation)) {
    return std::nullopt;
  }
  manifest.store_id.assign(store_id.data(), store_id.size());
  while (!bytes.empty()) {
    Digest model;
    if (!ConsumeBinary(bytes, model) || !ConsumeBinary(bytes, manifest.generations[model]))
      return std::nullopt;
  }
  return manifest;
}

}  // namespace

uint64_t Manifest::GenerationOf(std::string_view model) const {
  const auto found = generations.find(Sha256(model));
  return found == generations.end() ? default_generation : found->second;
}

absl::Status Manifest::Raise(std::string_view model, uint64_t step) {
  if (model.empty()) {
    default_generation += step;
    for (auto& [name, generation] : generations) generation += step;
    return absl::OkStatus();
  }
  if (generations.size() >= kMostModels && !generations.contains(Sha256(model))) {
    return Error(Code::kResourceExhausted,
                 "{} different models have been invalidated or cleared, which is the limit; stop "
                 "the daemon and empty its --ssd-dir",
                 kMostModels);
  }
  generations.try_emplace(Sha256(model), default_generation).first->second += step;
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Manifest>> ReadManifest(const std::filesystem::path& directory) {
  const std::filesystem::path path = directory / kFileName;
  const std::ifstream file(path, std::ios::binary);
  if (!file && errno != ENOENT) return SystemError(errno, "cannot read {}", path.string());
  std::ostringstream content;
  content << file.rdbuf();

  std::string_view bytes = content.view();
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
  return DecodeBody(bytes);
}

absl::Status WriteManifest(const std::filesystem::path& directory, const Manifest& manifest) {
  const std::string path = directory / kFileName;
  const std::string draft = path + ".new";
  const std::string bytes = Encode(manifest);
  const UniqueFd file(open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  if (!file.valid()) return SystemError(errno, "cannot create {}", draft);
  const UniqueFd parent(open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  errno = ENOSPC;  // What a short write means; it sets no errno.
  if (write(file.get(), bytes.data(), bytes.size()) != std::ssize(bytes) ||
      fsync(file.get()) != 0 || rename(draft.c_str(), path.c_str()) != 0 ||
      fsync(parent.get()) != 0) {
    return SystemError(errno, "cannot write {}", path);
  }
  return absl::OkStatus();
}

}  // namespace kvtier
