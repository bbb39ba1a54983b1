#include "policy/decisions.h"

namespace kvtier {
namespace {

// Admissions and the evictions that make room for them alternate.
constexpr size_t kEntriesOpenToMerging = 6;
constexpr std::chrono::milliseconds kMoment{50};

}  // namespace

std::string_view Name(Action action) {
  return NameFrom(
      action, {"admit", "refuse", "promote", "demote", "evict", "restore", "decline", "sample"});
}

std::string_view Name(Reason reason) {
  return NameFrom(
      reason, {"always", "least_recently_used", "lowest_score", "outranks_victim", "outranked",
               "ssd_takes_one", "free_space", "second_hit", "likely_to_return", "probation",
               "not_worth_a_write", "write_budget", "faster_than_prefill", "slower_than_prefill",
               "queue_too_long", "stale_estimate"});
}

void DecisionLog::Add(Time now, Action action, Tier tier, const std::string& model,
                      uint64_t segments, Bytes bytes, const Judgement& why) {
  const bool is_routing = action == Action::kRestore || action == Action::kDecline;
  auto entry = entries_.rbegin();
  for (size_t i = 0; !is_routing && i < kEntriesOpenToMerging && entry != entries_.rend();
       ++i, ++entry) {
    if (entry->action == action && entry->tier == tier && entry->reason == why.reason &&
        now - entry->time < kMoment && entry->model == model) {
      entry->segments += segments;
      entry->bytes += bytes;
      return;
    }
  }
  if (entries_.size() == kCapacity) entries_.pop_front();
  entries_.push_back({now, action, tier, why.reason, model, segments, bytes, why.terms});
}

}  // namespace kvtier
