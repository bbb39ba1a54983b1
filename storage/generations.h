#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "kvtier/namespace.h"

namespace kvtier {

// Each model's generation. Segments of any other generation are outdated.
//
// A generation has two halves; see kOneInvalidation. A raise sets its half to the Unix time, or to
// one more than it was if that is higher. So a later raise beats an earlier one even in a copy that
// never saw the earlier one, and copies with different histories merge by taking the higher halves.
class Generations {
 public:
  uint64_t Of(std::string_view model) const;
  // `step` is kOneInvalidation or kOneClear. An empty `model` stands for all.
  void Raise(std::string_view model, uint64_t step, std::chrono::system_clock::time_point now);
  // Returns whether anything has changed.
  bool Merge(const Generations& other);
  // Without all but the `count` models that were raised last.
  Generations Latest(size_t count) const;

  // As the manifest and the ledger store it.
  std::string Encode() const;
  static std::optional<Generations> Decode(std::string_view bytes);

  bool operator==(const Generations&) const = default;

 private:
  uint64_t Of(const Digest& model) const;

  std::map<Digest, uint64_t> by_model_;  // By the SHA-256 of the name.
  uint64_t of_others_ = 0;
};

}  // namespace kvtier
