#include "bench/speed/decisions.h"

#include <random>

#include "bench/harness/statistics.h"
#include "bench/harness/worker.h"
#include "policy/policy.h"

namespace kvtier::bench {
namespace {

constexpr size_t kPromptLength = 100;
constexpr size_t kTimedRequests = 4000;

// Stores prompts of one length. A prompt's place is a run of segment ids, whose last is its leaf.
class PolicyDriver {
 public:
  PolicyDriver(PolicyKind kind, size_t segments)
      : policy_(MakePolicy({kind}, 2 * segments, costs_)), numbers_(segments / kPromptLength) {
    for (size_t place = 0; place < numbers_.size(); ++place) Admit(place);
  }

  DecisionTimes Run() {
    DecisionTimes times;
    calls_.clear();
    std::mt19937_64 random(1);
    for (size_t request = 0; request < kTimedRequests; ++request) {
      times.hit += Hit(random() % numbers_.size());
      size_t place = 0;
      times.eviction += EvictPrompt(place);
      times.admission += Admit(place);
    }
    for (double* total : {&times.hit, &times.admission, &times.eviction})
      *total /= kTimedRequests * kPromptLength;
    times.longest_call = Quantile(calls_, 0.9999);
    return times;
  }

 private:
  static SegmentId IdOf(size_t place, size_t depth) {
    return static_cast<SegmentId>(place * kPromptLength + depth);
  }

  double Timed(const auto& call) {
    const Time start = Clock::now();
    call();
    return calls_.emplace_back(Seconds(Clock::now() - start));
  }

  std::vector<SegmentFacts> FactsOf(size_t place, KeySpan keys) const {
    std::vector<SegmentFacts> facts;
    facts.reserve(kPromptLength);
    for (size_t depth = 0; depth < kPromptLength; ++depth)
      facts.push_back({IdOf(place, depth), space_, keys[depth], MiB(2)});
    return facts;
  }

  double Hit(size_t place) {
    const KeyChain keys = NumberedChain(numbers_[place], kPromptLength);
    const std::vector<SegmentFacts> facts = FactsOf(place, keys);
    return Timed([&] { policy_->Requested({space_, keys}); }) + Timed([&] { policy_->Use(facts); });
  }

  double Admit(size_t place) {
    const KeyChain keys = NumberedChain(numbers_[place] = next_number_++, kPromptLength);
    const std::vector<SegmentFacts> facts = FactsOf(place, keys);
    double seconds = Timed([&] {
                       policy_->Requested({space_, keys});
                     }) +
                     Timed([&] {
                       policy_->Offered({space_, keys});
                     });
    for (const SegmentFacts& segment : facts) {
      seconds += Timed([&] {
        policy_->Add(segment);
        policy_->AdmitToSsd(segment.id, Occasion::kLeaving, false);
        policy_->Enter(Pool::kSsd, segment.id, 0);
        if (Index(segment.id) % kPromptLength > 0)
          policy_->Leave(Pool::kSsd, static_cast<SegmentId>(Index(segment.id) - 1));
      });
    }
    return seconds;
  }

  // Asks for a victim for each segment, but keeps to the prompt of the first, so its place is free.
  double EvictPrompt(size_t& place) {
    double seconds = 0;
    for (size_t depth = kPromptLength; depth-- > 0;) {
      seconds += Timed([&] {
        const SegmentId victim = *policy_->Victim(Pool::kSsd, {}, 0);
        if (depth + 1 == kPromptLength) place = Index(victim) / kPromptLength;
        policy_->WhyVictim(Pool::kSsd, victim);
        policy_->Leave(Pool::kSsd, IdOf(place, depth));
        if (depth > 0) policy_->Enter(Pool::kSsd, IdOf(place, depth - 1), 0);
      });
    }
    return seconds;
  }

  Costs costs_{{}};
  const SpaceId space_ = costs_.OpenSpace({"model", Tokens(256)});
  const std::unique_ptr<Policy> policy_;
  std::vector<uint64_t> numbers_;  // Of the prompt in each place.
  uint64_t next_number_ = 0;
  std::vector<double> calls_;
};

}  // namespace

DecisionTimes TimeDecisions(PolicyKind kind, size_t segments) {
  return PolicyDriver(kind, segments).Run();
}

}  // namespace kvtier::bench
