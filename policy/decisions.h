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

// A term that played no part has no value. Times are for one segment, or for a whole restore.
struct Terms {
  std::optional<double> reuse_probability;
  std::optional<double> prefill_seconds;
  std::optional<double> restore_seconds;
  std::optional<double> queue_seconds;
  // Both in seconds saved for each GiB held an hour, or for a write, for each GiB written.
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

// The latest decisions, oldest first. Like decisions of one moment share an entry, which keeps the
// terms of the first, so a long chain does not push all else out.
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
