// What a policy decided, and why. Nothing here identifies a key. docs/operating/policy.md explains
// the words.
#pragma once

#include <deque>
#include <optional>
#include <string>

#include "policy/types.h"

namespace kvtier {

enum class Action : uint8_t {
  kAdmit,
  kRefuse,
  kPromote,
  kDemote,
  kEvict,
  kRestore,
  kDecline,
  kSample
};

enum class Reason : uint8_t {
  kAlways,
  kLeastRecentlyUsed,
  kLowestScore,
  kOutranksVictim,
  kOutranked,
  kSsdTakesOne,
  kFreeSpace,
  kSecondHit,
  kLikelyToReturn,
  kProbation,
  kNotWorthAWrite,
  kWriteBudget,
  kFasterThanPrefill,
  kSlowerThanPrefill,
  kQueueTooLong,
  kStaleEstimate,
};

std::string_view Name(Action action);
std::string_view Name(Reason reason);

// The numbers behind a decision; unused ones are empty. Times are for a segment or a whole restore.
struct Terms {
  std::optional<double> reuse_probability;
  std::optional<double> prefill_seconds;
  std::optional<double> restore_seconds;
  std::optional<double> queue_seconds;
  // Both are in seconds saved per GiB held for 1,000 requests or, for a write, per GiB written.
  std::optional<double> score;
  std::optional<double> threshold;
};

struct Judgement {
  bool yes = false;
  Reason reason = Reason::kAlways;
  Terms terms;
};

struct Decision {
  Time time;
  Action action = Action::kAdmit;
  Tier tier = Tier::kRam;
  Reason reason = Reason::kAlways;
  std::string model;
  uint64_t segments = 0;
  Bytes bytes;
  Terms terms;
};

// The latest decisions, oldest first. Decisions of the same kind within a short time share one
// entry, with the terms of the first, so that one long prompt does not fill the log.
class DecisionLog {
 public:
  static constexpr size_t kCapacity = 1024;

  void Add(Time now, Action action, Tier tier, const std::string& model, uint64_t segments,
           Bytes bytes, const Judgement& why);
  const std::deque<Decision>& entries() const { return entries_; }

 private:
  std::deque<Decision> entries_;
};

}  // namespace kvtier
