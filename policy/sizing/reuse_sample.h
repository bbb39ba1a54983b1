#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kvtier/units.h"

namespace kvtier {

// What one position of a namespace's prompts holds, over all groups and shards.
struct PositionSize {
  Tokens tokens;
  Bytes bytes;
};

// A sample of an LRU cache of unlimited size. It finds a reused position's depth: the size of the
// smallest LRU cache that would still have held it.
//
// Each use of a prompt leaves a few evenly spaced marks on it, and each mark stands for the
// positions around it. They are drawn anew at every use. A sample chosen by the keys' hashes would
// have a popular prefix either always or never, and be far off in both cases. Neighbouring marks
// merge as they sink, so memory grows with the logarithm of the depth, and the relative error is
// the same at every size.
//
// Not thread-safe. Equal calls give equal results.
class ReuseSample {
 public:
  static constexpr Bytes kDeepest{uint64_t{1} << 50};

  struct Reuse {
    size_t position;
    Bytes depth;
    double tokens;  // That the mark stood for.
  };

  // Returns the marks that lie on a prompt, whose keys' hashes are `keys`. Then its first `used`
  // positions become the most recent, the head before the end.
  std::vector<Reuse> Use(std::span<const uint64_t> keys, size_t used, PositionSize size);

  // The size of all distinct positions so far, up to about kDeepest.
  Bytes depth() const { return total_; }
  size_t marks() const { return marks_.size(); }

 private:
  struct Mark {
    uint64_t key = 0;
    Bytes bytes;  // Zero once its position has been used again.
    double tokens = 0;
  };

  void MarkPrompt(std::span<const uint64_t> keys, PositionSize size);
  void Append(const Mark& mark);
  void Remove(size_t index);
  Bytes NewerThan(size_t index) const;
  void Merge();

  std::vector<Mark> marks_;  // Oldest first.
  std::vector<Bytes> sums_;  // A Fenwick tree of the marks' bytes.
  absl::flat_hash_map<uint64_t, uint32_t> index_of_;
  Bytes total_;
  size_t after_merge_ = 0;
  std::mt19937_64 random_;
};

}  // namespace kvtier
