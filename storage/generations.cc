#include "storage/generations.h"

#include <algorithm>
#include <vector>

#include "base/binary.h"
#include "base/sha256.h"
#include "storage/ssd/index_records.h"

namespace kvtier {
namespace {

// A clock that is far ahead must leave room in a half to count on.
constexpr int64_t kLatestTime = 0xF000'0000;

uint64_t HalfOf(uint64_t generation, uint64_t step) { return generation / step % kOneClear; }

uint64_t Higher(uint64_t one, uint64_t other) {
  return std::max(HalfOf(one, kOneClear), HalfOf(other, kOneClear)) * kOneClear +
         std::max(InvalidationsIn(one), InvalidationsIn(other));
}

uint64_t SecondsAt(std::chrono::system_clock::time_point now) {
  return std::clamp<int64_t>(std::chrono::system_clock::to_time_t(now), 0, kLatestTime);
}

// Tells a tenant's entry from a model's, with which it shares one list when encoded.
constexpr std::string_view kTenantMark = "KVTENANT";

Digest TenantKey(std::string_view tenant, std::string_view model) {
  Digest key = FieldHasher().Add("tenant", tenant).Add("model", model).Finish();
  std::ranges::copy(kTenantMark, key.begin());
  return key;
}

bool IsOfTenant(const Digest& key) { return AsText(key).starts_with(kTenantMark); }

}  // namespace

uint64_t Generations::Of(std::string_view model) const { return Of(Sha256(model)); }

uint64_t Generations::Of(const Digest& model) const {
  const auto found = by_model_.find(model);
  return found == by_model_.end() ? of_others_ : found->second;
}

void Generations::Raise(std::string_view model, uint64_t step,
                        std::chrono::system_clock::time_point now) {
  const uint64_t time = SecondsAt(now);
  const auto above = [&](uint64_t generation) {
    return std::max(HalfOf(generation, step) + 1, time) * step;
  };
  if (!model.empty()) {
    uint64_t& generation = by_model_.try_emplace(Sha256(model), of_others_).first->second;
    generation = Higher(generation, above(generation));
    return;
  }
  Generations all;
  all.of_others_ = above(of_others_);
  for (const auto& [name, generation] : by_model_)
    all.of_others_ = std::max(all.of_others_, above(generation));
  Merge(all);
}

uint64_t Generations::Of(std::string_view model, const std::optional<std::string>& tenant) const {
  if (by_tenant_.empty() || !tenant) return Of(model) + TenantClears() * kOneClear;
  uint64_t generation = Of(model);
  for (const std::string_view scope : {std::string_view(), model}) {
    if (const auto found = by_tenant_.find(TenantKey(*tenant, scope)); found != by_tenant_.end())
      generation += found->second;
  }
  return generation;
}

void Generations::ClearTenant(std::string_view tenant, std::string_view model,
                              std::chrono::system_clock::time_point now) {
  uint64_t& clears = by_tenant_[TenantKey(tenant, model)];
  clears = std::max(HalfOf(clears, kOneClear) + 1, SecondsAt(now)) * kOneClear;
}

uint64_t Generations::TenantClears() const {
  uint64_t sum = 0;
  for (const auto& [key, clears] : by_tenant_) sum += HalfOf(clears, kOneClear);
  return sum;
}

bool Generations::Merge(const Generations& other) {
  const Generations before = *this;
  for (const auto& [key, clears] : other.by_tenant_)
    by_tenant_[key] = std::max(by_tenant_[key], clears);
  for (const auto& [model, generation] : other.by_model_) by_model_.try_emplace(model, of_others_);
  for (auto& [model, generation] : by_model_) generation = Higher(generation, other.Of(model));
  of_others_ = Higher(of_others_, other.of_others_);
  std::erase_if(by_model_, [this](const auto& entry) { return entry.second == of_others_; });
  return *this != before;
}

Generations Generations::Latest(size_t count) const {
  std::vector<std::pair<Digest, uint64_t>> entries(by_model_.begin(), by_model_.end());
  entries.insert(entries.end(), by_tenant_.begin(), by_tenant_.end());
  const auto own_raise = [this](const auto& entry) {
    const uint64_t cleared = HalfOf(entry.second, kOneClear);
    return std::max(
        cleared == HalfOf(of_others_, kOneClear) && !IsOfTenant(entry.first) ? 0 : cleared,
        InvalidationsIn(entry.second));
  };
  const auto end = entries.begin() + std::min(count, entries.size());
  std::ranges::nth_element(entries, end, std::greater(), own_raise);
  Generations latest;
  for (auto next = entries.begin(); next != end; ++next)
    (IsOfTenant(next->first) ? latest.by_tenant_ : latest.by_model_).insert(*next);
  latest.of_others_ = of_others_;
  return latest;
}

std::string Generations::Encode() const {
  std::string bytes;
  AppendBinary(bytes, of_others_);
  for (const auto* entries : {&by_model_, &by_tenant_}) {
    for (const auto& [key, generation] : *entries) {
      AppendBinary(bytes, key);
      AppendBinary(bytes, generation);
    }
  }
  return bytes;
}

std::optional<Generations> Generations::Decode(std::string_view bytes) {
  Generations decoded;
  if (!ConsumeBinary(bytes, decoded.of_others_)) return std::nullopt;
  while (!bytes.empty()) {
    Digest key;
    if (!ConsumeBinary(bytes, key) ||
        !ConsumeBinary(bytes, (IsOfTenant(key) ? decoded.by_tenant_ : decoded.by_model_)[key]))
      return std::nullopt;
  }
  return decoded;
}

}  // namespace kvtier
