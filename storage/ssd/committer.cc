#include "storage/ssd/committer.h"

#include <algorithm>
#include <iterator>

#include "base/thread_pool.h"

namespace kvtier {
namespace {

constexpr std::chrono::milliseconds kGroupTime{100};
constexpr std::chrono::seconds kRetryTime{1};

}  // namespace

Committer::Committer(Commit commit, Report report)
    : commit_(std::move(commit)), report_(std::move(report)), thread_([this] { Run(); }) {}

Committer::~Committer() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  changed_.NotifyOne();
  thread_.join();
}

void Committer::Add(IndexChange change) {
  const Lock lock(mutex_);
  waiting_.push_back(std::move(change));
  if (due_ != Time::max()) return;
  due_ = Clock::now() + kGroupTime;
  changed_.NotifyOne();
}

void Committer::Hurry() {
  const Lock lock(mutex_);
  due_ = Time();
  changed_.NotifyOne();
}

// Returns false for the last group.
bool Committer::TakeGroup(std::vector<IndexChange>& group) {
  const Lock lock(mutex_);
  if (!group.empty()) due_ = Clock::now() + kRetryTime;
  while (!stopping_ && Clock::now() < due_) changed_.Wait(mutex_, due_);
  due_ = Time::max();
  std::move(waiting_.begin(), waiting_.end(), std::back_inserter(group));
  waiting_.clear();
  return !stopping_;
}

void Committer::Run() {
  NameThisThread("kvtier-commit");
  std::vector<IndexChange> group;
  uint64_t committed = 0;
  for (bool running = true; running;) {
    running = TakeGroup(group);
    if (group.empty()) continue;
    const Time start = Clock::now();
    const ThreadUsage before = ThreadUsage::Now();
    const absl::Status status = commit_(group);
    if (status.ok()) {
      committed += group.size();
      group.clear();
    }
    report_({status, committed, Clock::now() - start, ThreadUsage::Now() - before});
  }
}

}  // namespace kvtier
