#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "kvtier/namespace.h"

namespace kvtier {

// Each model's generation: a number that `kvtier invalidate` and `kvtier clear` raise. A segment
// that was stored under another generation than its model's current one is never served.
//
// The low 32 bits rise with invalidations and the high 32 bits with clears. Raise sets its half to
// the Unix time, or adds one if that gives more. So a later raise beats an earlier one even in a
// copy that never saw the earlier one, and Merge need only take the higher value of each half.
//
// A tenant's clears, of all models or of one, have numbers of their own, which rise in the same
// way. They are added to the high half, so two generations can be compared only for equality there.
class Generations {
 public:
  uint64_t Of(std::string_view model) const;
  // `step` is kOneInvalidation or kOneClear. An empty `model` raises every model.
  void Raise(std::string_view model, uint64_t step, std::chrono::system_clock::time_point now);
  // An unknown tenant may be any, so every tenant's clear changes its generation.
  uint64_t Of(std::string_view model, const std::optional<std::string>& tenant) const;
  // An empty `model` clears the tenant's data of every model.
  void ClearTenant(std::string_view tenant, std::string_view model,
                   std::chrono::system_clock::time_point now);
  // Rises with each clear of any tenant, and is zero before the first.
  uint64_t TenantClears() const;
  // Returns whether anything has changed.
  bool Merge(const Generations& other);
  // A copy that keeps its own entry only for the `count` models and tenants that were raised most
  // recently.
  Generations Latest(size_t count) const;

  // The binary form that the SSD's manifest and the daemon's Ledger store.
  std::string Encode() const;
  static std::optional<Generations> Decode(std::string_view bytes);

  bool operator==(const Generations&) const = default;

 private:
  uint64_t Of(const Digest& model) const;

  std::map<Digest, uint64_t> by_model_;  // Keyed by the SHA-256 of the model's name.
  uint64_t of_others_ = 0;               // The generation of every model without an entry.
  std::map<Digest, uint64_t> by_tenant_;
};

}  // namespace kvtier
