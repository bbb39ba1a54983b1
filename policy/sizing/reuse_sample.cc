#include "policy/sizing/reuse_sample.h"

#include <algorithm>
#include <utility>

namespace kvtier {
namespace {

constexpr size_t kMarksPerPrompt = 32;
// Marks merge while they stand for less than their depth divided by this.
constexpr uint64_t kResolution = 512;
constexpr size_t kMarksBetweenMerges = 4096;

double Real(Bytes size) { return static_cast<double>(size.count()); }

}  // namespace

std::vector<ReuseSample::Reuse> ReuseSample::Use(std::span<const uint64_t> keys, size_t used,
                                                 PositionSize size) {
  std::vector<Reuse> reuses;
  std::vector<size_t> replaced;
  for (size_t position = 0; position < keys.size(); ++position) {
    const auto found = index_of_.find(keys[position]);
    if (found == index_of_.end()) continue;
    const Mark& mark = marks_[found->second];
    // On average, the position is in the middle of those that its mark stands for.
    reuses.push_back(
        {position, NewerThan(found->second) + (mark.bytes + size.bytes) / 2, mark.tokens});
    if (position >= used) continue;
    replaced.push_back(found->second);
    index_of_.erase(found);
  }
  for (const size_t index : replaced) Remove(index);
  if (size.bytes > Bytes(0)) MarkPrompt(keys.first(used), size);
  if (marks_.size() >= after_merge_ + kMarksBetweenMerges) Merge();
  return reuses;
}

void ReuseSample::MarkPrompt(std::span<const uint64_t> keys, PositionSize size) {
  const size_t count = std::min(keys.size(), kMarksPerPrompt);
  for (size_t part = count; part > 0; --part) {
    const size_t first = keys.size() * (part - 1) / count;
    const size_t length = keys.size() * part / count - first;
    Append({keys[first + random_() % length], size.bytes * length,
            static_cast<double>(size.tokens.count() * length)});
  }
}

void ReuseSample::Append(const Mark& mark) {
  const size_t index = marks_.size();
  Bytes sum = mark.bytes;
  for (size_t bit = 1; (index & bit) != 0; bit <<= 1) sum += sums_[index ^ bit];
  marks_.push_back(mark);
  sums_.push_back(sum);
  index_of_[mark.key] = index;
  total_ += mark.bytes;
}

void ReuseSample::Remove(size_t index) {
  const Bytes bytes = std::exchange(marks_[index].bytes, {});
  total_ -= bytes;
  for (; index < sums_.size(); index |= index + 1) sums_[index] -= bytes;
}

Bytes ReuseSample::NewerThan(size_t index) const {
  Bytes newer = total_;
  for (size_t end = index + 1; end > 0; end &= end - 1) newer -= sums_[end - 1];
  return newer;
}

// A mark survives a merge with the chance of its share of the bytes, and then counts for as much
// more. So the bytes stay exact, and each position's expected count stays the same.
void ReuseSample::Merge() {
  std::vector<Mark> kept;
  Bytes depth;
  for (auto mark = marks_.rbegin(); mark != marks_.rend() && depth < kDeepest; ++mark) {
    if (mark->bytes == Bytes(0)) continue;
    depth += mark->bytes;
    if (kept.empty() || kept.back().bytes + mark->bytes > depth / kResolution) {
      kept.push_back(*mark);
      continue;
    }
    const Bytes both = kept.back().bytes + mark->bytes;
    const Mark survivor = Bytes(random_()) % both < mark->bytes ? *mark : kept.back();
    kept.back() = {survivor.key, both, survivor.tokens * Real(both) / Real(survivor.bytes)};
  }
  marks_.clear();
  sums_.clear();
  index_of_.clear();
  index_of_.reserve(kept.size() + kMarksBetweenMerges);
  total_ = {};
  for (; !kept.empty(); kept.pop_back()) Append(kept.back());
  after_merge_ = marks_.size();
}

}  // namespace kvtier
