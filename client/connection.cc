#include "client/connection.h"

#include <utility>

#include "base/limits.h"
#include "base/runtime_dir.h"

namespace kvtier::client {
namespace {

constexpr std::chrono::milliseconds kRetryTime{250};
// Once an attempt has hung for this long, calls stop waiting for it.
constexpr std::chrono::seconds kAttemptTime{2};
constexpr std::chrono::seconds kReintroductionTime{30};

template <typename State>
void AddLive(std::vector<std::weak_ptr<State>>& list, const std::shared_ptr<State>& added) {
  std::erase_if(list, [](const std::weak_ptr<State>& state) { return state.expired(); });
  list.push_back(added);
}

}  // namespace

NamespaceState::~NamespaceState() {
  if (const auto alive = connection.lock())
    alive->PostIfAttached([gone = id, of = digest](Session& session) { session.Close(of, gone); });
}

Connection::Connection(ClientOptions options)
    : options_(std::move(options)),
      session_(absl::UnavailableError("the daemon has not answered yet")),
      tasks_("kvtier-client", 2 * kMaxTransfersPerWorker),
      attacher_([this] { KeepAttached(); }) {}

void Connection::Close() {
  {
    const Lock lock(mutex_);
    closed_ = true;
  }
  changed_.NotifyAll();
  closer_->Cancel();
  attacher_.join();
  tasks_.Join();
}

absl::StatusOr<std::shared_ptr<Session>> Connection::Current(Time deadline) {
  const Lock lock(mutex_);
  if (closed_) return absl::UnavailableError("the client has been destroyed");
  if (session_.ok()) return session_;
  // An attempt that is under way may have looked just before the daemon came.
  const uint64_t awaited = attempts_ended_ + (attempt_began_ ? 2 : 1);
  attempt_wanted_ = true;
  changed_.NotifyAll();
  while (!session_.ok() && !closed_ && attempts_ended_ < awaited) {
    const Time limit = std::min(deadline, attempt_began_.value_or(Clock::now()) + kAttemptTime);
    if (!changed_.Wait(mutex_, limit) && !session_.ok())
      return absl::UnavailableError("the daemon does not answer");
  }
  return session_;
}

void Connection::KeepAttached() {
  NameThisThread("kvtier-attach");
  // The first daemon that takes it in is the one it stays with, so that the restart of a user's own
  // does not move that user's prompts to the system's.
  ClientOptions options = options_;
  for (std::string settled = options_.runtime_dir; BeginAttempt();) {
    const absl::StatusOr<std::string> found = FindDaemon(settled);
    options.runtime_dir = found.value_or("");
    const auto session = found.ok() ? Session::Attach(options, closer_) : found.status();
    EndAttempt(session);
    if (!session.ok()) continue;
    settled = *found;
    Reintroduce(**session);
    absl::Status ended = (*session)->AwaitEnd();
    const Lock lock(mutex_);
    session_ = std::move(ended);
  }
}

bool Connection::BeginAttempt() {
  const Lock lock(mutex_);
  const Time next = Clock::now() + kRetryTime;
  while (!closed_ && !attempt_wanted_ && changed_.Wait(mutex_, next)) {
  }
  attempt_wanted_ = false;
  attempt_began_ = Clock::now();
  return !closed_;
}

void Connection::EndAttempt(absl::StatusOr<std::shared_ptr<Session>> result) {
  const Lock lock(mutex_);
  session_ = std::move(result);
  attempt_began_.reset();
  ++attempts_ended_;
  changed_.NotifyAll();
}

// What fails here is tried again, and reported, by the call that needs it.
void Connection::Reintroduce(Session& session) {
  std::vector<std::weak_ptr<NamespaceState>> namespaces;
  std::vector<std::weak_ptr<RegionState>> regions;
  {
    const Lock lock(mutex_);
    namespaces = namespaces_;
    regions = regions_;
  }
  const Time deadline = Clock::now() + kReintroductionTime;
  for (const auto& known : namespaces) {
    if (const Namespace space = known.lock()) session.Open(*space, deadline).IgnoreError();
  }
  for (const auto& known : regions) {
    if (const Region region = known.lock()) session.Register(*region, deadline).IgnoreError();
  }
}

void Connection::Post(ThreadPool::Task task) {
  const Lock lock(mutex_);
  if (!closed_) tasks_.Post(std::move(task));
}

void Connection::PostIfAttached(absl::AnyInvocable<void(Session&)> task) {
  const Lock lock(mutex_);
  if (closed_ || !session_.ok()) return;
  tasks_.Post([session = *session_, task = std::move(task)]() mutable { task(*session); });
}

void Connection::Remember(const Namespace& space) {
  const Lock lock(mutex_);
  AddLive(namespaces_, space);
}

void Connection::Remember(const Region& region) {
  const Lock lock(mutex_);
  AddLive(regions_, region);
}

std::shared_ptr<LeaseState> Connection::ShareLease(uint64_t id) {
  const Lock lock(mutex_);
  std::shared_ptr<LeaseState> lease = leases_[id].lock();
  if (!lease)
    leases_[id] = lease = std::shared_ptr<LeaseState>(new LeaseState{shared_from_this(), id});
  return lease;
}

void Connection::DropLease(uint64_t id, bool release) {
  const Lock lock(mutex_);
  if (const auto found = leases_.find(id); found != leases_.end() && found->second.expired())
    leases_.erase(found);
  if (!release || closed_ || !session_.ok() || !releasing_.insert(id).second) return;
  tasks_.Post([this, session = *session_, id] {
    session->Release(id, Clock::now() + kCleanUpTime);
    const Lock relock(mutex_);
    releasing_.erase(id);
    changed_.NotifyAll();
  });
}

void Connection::AwaitReleases(Time deadline) {
  const Lock lock(mutex_);
  for (const uint64_t id : std::vector(releasing_.begin(), releasing_.end())) {
    while (releasing_.contains(id) && changed_.Wait(mutex_, deadline)) {
    }
  }
}

}  // namespace kvtier::client
