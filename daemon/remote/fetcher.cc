#include "daemon/remote/fetcher.h"

#include <set>

#include "base/errors.h"
#include "daemon/remote/object_receiver.h"

namespace kvtier::daemon {
namespace {

constexpr size_t kMostFetches = 64;
// A local hit is useful from this share of what the engine lacks. Its lookup then has only this
// share of --remote-wait-ms to lose.
constexpr uint32_t kUsefulHitDivisor = 4;
constexpr int kPatienceOfHitDivisor = 10;

uint32_t SharedLength(const SharedPrompt& one, const SharedPrompt& other) {
  if (one.space.digest != other.space.digest || one.space.generation != other.space.generation ||
      one.keys.key_bytes != other.keys.key_bytes)
    return 0;
  const std::string& keys = one.keys.packed;
  return (std::ranges::mismatch(keys, other.keys.packed).in1 - keys.begin()) / one.keys.key_bytes;
}

}  // namespace

struct Fetcher::Job {
  explicit Job(Lookup of) : lookup(std::move(of)) {}

  // Whether nothing before that position is still to come.
  bool HasSettled(uint32_t position) const {
    const size_t first = fetching.empty() ? next : std::min(next, *fetching.begin());
    return is_planned && (first >= end || wanted[first].position >= position);
  }

  const Lookup lookup;
  std::unique_ptr<LocalCache::Opened> opened;
  std::vector<SegmentPlace> wanted;
  // The prefill time that each byte saves, and that those so far have saved.
  std::atomic<double> seconds_per_byte = 0;
  std::atomic<double> saved_seconds = 0;
  // These are guarded by the fetcher's lock, and count in `wanted`.
  bool is_planned = false;
  size_t next = 0;
  size_t end = 0;
  std::set<size_t> fetching;
  size_t lanes = 1;  // The steps that are posted or running.
};

Fetcher::Fetcher(const RemoteConfig& config, ObjectStore& store, RemoteLink& link,
                 LocalCache& local)
    : config_(config),
      store_(store),
      link_(link),
      local_(local),
      first_objects_("kvtier-ask", config.connections),
      other_objects_("kvtier-fetch", config.connections) {}

Fetcher::~Fetcher() {
  first_objects_.Join();
  other_objects_.Join();
}

size_t Fetcher::running() const {
  const Lock lock(mutex_);
  return jobs_.size();
}

bool Fetcher::Fetch(Lookup lookup) {
  const uint32_t length = lookup.prompt.keys.size();
  const double prefill = lookup.prompt.SecondsToCompute(lookup.hit, length);
  const Time began = lookup.began;
  const Time deadline =
      std::min(lookup.deadline, began + FromSeconds(std::min(prefill, Seconds(config_.wait))));
  const bool has_useful_hit =
      (lookup.hit - lookup.have) * kUsefulHitDivisor >= length - lookup.have;
  const bool is_stalled = Clock::now() - link_.silent_since() >= config_.wait;
  if (!link_.Check().ok() || is_stalled) {
    link_.Count(RemoteEvent::kLookupBypassed);
    local_.driver().meter().RecordRemote(TierOp::kRead, std::nullopt, {});
    return false;
  }
  if (!link_.IsWorthFetching({.segments = 1}, 1, prefill)) {
    link_.Count(RemoteEvent::kFetchDeclined);
    return false;
  }

  const Lock lock(mutex_);
  for (const std::shared_ptr<Job>& other : jobs_) {
    const uint32_t shared = SharedLength(lookup.prompt, other->lookup.prompt);
    if (other->lookup.hit > lookup.hit || shared <= lookup.hit || other->HasSettled(shared))
      continue;
    const std::shared_ptr<const Job> kept = other;  // It may leave the list during the wait.
    return Await(*kept, shared, began, deadline, has_useful_hit);
  }
  if (jobs_.size() >= kMostFetches) {
    link_.Count(RemoteEvent::kLookupBypassed);
    return false;
  }
  link_.Count(RemoteEvent::kLookup);
  const auto job = jobs_.emplace_back(std::make_shared<Job>(std::move(lookup)));
  first_objects_.Post([this, job] { Begin(job); });
  Await(*job, length, began, deadline, has_useful_hit);
  return false;
}

// A lookup with a useful hit waits only while the bytes that arrive save more time than has passed.
bool Fetcher::Await(const Job& job, uint32_t until, Time began, Time deadline,
                    bool has_useful_hit) {
  const Duration patience = has_useful_hit ? config_.wait / kPatienceOfHitDivisor : config_.wait;
  const double saved_before = job.saved_seconds;
  while (!job.HasSettled(until)) {
    const Time limit = std::min({deadline, link_.silent_since() + patience,
                                 began + patience + FromSeconds(job.saved_seconds - saved_before)});
    if (Clock::now() >= limit || link_.latency() >= patience) {
      link_.Count(RemoteEvent::kFetchLate);
      return false;
    }
    progress_.Wait(mutex_, limit);
  }
  return true;
}

void Fetcher::Begin(const std::shared_ptr<Job>& job) {
  std::vector<SegmentPlace> wanted = Plan(*job).value_or(std::vector<SegmentPlace>());
  {
    const Lock lock(mutex_);
    job->wanted = std::move(wanted);
    job->end = job->wanted.size();
    job->is_planned = true;
  }
  Step(job);
}

absl::StatusOr<std::vector<SegmentPlace>> Fetcher::Plan(Job& job) {
  const Lookup& lookup = job.lookup;
  KVTIER_RETURN_IF_ERROR(link_.Check());
  KVTIER_ASSIGN_OR_RETURN(job.opened, local_.Open(lookup.prompt));
  const auto ask = [&](std::span<const SegmentPlace> places) {
    std::vector<std::string> names;
    for (const SegmentPlace place : places) names.push_back(lookup.prompt.IdOf(place).Name());
    RemoteLink::Reading reading(link_);
    const Time start = Clock::now();
    absl::StatusOr<std::vector<bool>> found = store_.Has(names);
    if (found.ok()) {
      reading.Hear();
      link_.NoteLatency(Clock::now() - start);
    } else {
      link_.Break(found.status());
    }
    return found;
  };
  return PlanFetch(lookup.prompt.space.shape, job.opened->survey, lookup.have, lookup.hit, ask);
}

void Fetcher::Step(const std::shared_ptr<Job>& job) {
  size_t index = 0;
  {
    const Lock lock(mutex_);
    if (job->next >= job->end) {
      if (--job->lanes == 0) jobs_.remove(job);
      progress_.NotifyAll();
      return;
    }
    index = job->next++;
    job->fetching.insert(index);
  }
  const absl::Status status = FetchObject(job, index);
  const Lock lock(mutex_);
  job->fetching.erase(index);
  if (!status.ok() && !absl::IsAlreadyExists(status)) job->end = std::min(job->end, index);
  progress_.NotifyAll();
  other_objects_.Post([this, job] { Step(job); });
}

// The first object tells that the store has the prompt, and how large its segments are.
absl::Status Fetcher::Decide(const std::shared_ptr<Job>& job, Bytes first_size) {
  const Work work{job->wanted.size(), first_size * job->wanted.size()};
  const uint32_t end = std::max(job->wanted.back().position, job->lookup.hit) + 1;
  const double prefill = job->lookup.prompt.SecondsToCompute(job->lookup.hit, end);
  if (!link_.IsWorthFetching(work, config_.connections, prefill)) {
    link_.Count(RemoteEvent::kFetchDeclined);
    return absl::AbortedError("computing is faster");
  }
  job->seconds_per_byte = prefill / static_cast<double>(work.bytes.count());
  const Lock lock(mutex_);
  for (; job->lanes < std::min(config_.connections, job->end); ++job->lanes)
    other_objects_.Post([this, job] { Step(job); });
  return absl::OkStatus();
}

absl::Status Fetcher::FetchObject(const std::shared_ptr<Job>& job, size_t index) {
  KVTIER_RETURN_IF_ERROR(link_.Check());
  const std::string name = job->lookup.prompt.IdOf(job->wanted[index]).Name();
  const Time start = Clock::now();
  Bytes size;
  absl::Status status;
  {
    RemoteLink::Reading reading(link_);
    const auto on_header = [&](Bytes announced) -> absl::Status {
      if (index == 0) {
        link_.NoteLatency(Clock::now() - start);
        KVTIER_RETURN_IF_ERROR(Decide(job, announced));
      }
      size = announced;
      return absl::OkStatus();
    };
    bool is_timed = false;
    const auto on_bytes = [&](Bytes count) {
      reading.Hear();
      if (size > Bytes(0) && !std::exchange(is_timed, true)) reading.BeginSegment(size);
      job->saved_seconds += job->seconds_per_byte * static_cast<double>(count.count());
    };
    ObjectReceiver receiver(*job->opened, job->wanted[index], {on_header, on_bytes});
    status = store_.Get(name, receiver);
    if (status.ok()) status = receiver.Finish();
    if (absl::IsNotFound(status)) reading.Hear();
  }
  const Duration time = Clock::now() - start;
  if (absl::IsNotFound(status) && index == 0) link_.NoteLatency(time);
  if (absl::IsNotFound(status) || absl::IsAlreadyExists(status) || absl::IsAborted(status))
    return status;
  local_.driver().meter().RecordRemote(TierOp::kRead,
                                       status.ok() ? std::optional(time) : std::nullopt, size);
  if (absl::IsDataLoss(status)) {
    link_.Count(RemoteEvent::kObjectDamaged);
    store_.Delete(name).IgnoreError();  // So that the next upload replaces it.
  } else if (!status.ok()) {
    link_.Break(status);
  }
  return status;
}

}  // namespace kvtier::daemon
