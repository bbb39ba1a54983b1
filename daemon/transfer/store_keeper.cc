#include "daemon/transfer/store_keeper.h"

#include <pthread.h>

#include "base/errors.h"
#include "daemon/ledger.h"
#include "daemon/transfer/ssd_shares.h"
#include "daemon/transfer/store_runner.h"
#include "daemon/waiting.h"
#include "storage/ssd/unstripe.h"

namespace kvtier::daemon {
namespace {

constexpr std::chrono::milliseconds kWatchPeriod{200};
constexpr std::chrono::milliseconds kPollPeriod{10};
// The core's lock is not fair, so those who wait for it need a moment to take it.
constexpr std::chrono::microseconds kPauseBetweenSlices{100};
// Also lets a clean-up job finish deleting before the files are made again.
constexpr std::chrono::seconds kShortestWait{1};
constexpr std::chrono::seconds kLongestWait{8};

auto GiveUpAfter(Duration time, const std::stop_token& stop) {
  return [stop, deadline = Clock::now() + time] {
    return stop.stop_requested() || Clock::now() >= deadline;
  };
}

Duration CpuTimeOf(std::jthread& thread) {
  clockid_t clock{};
  timespec time{};
  if (pthread_getcpuclockid(thread.native_handle(), &clock) == 0) clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

StoreKeeper::StoreKeeper(Driver& driver, StoreRunner& store, const SsdConfig& config,
                         std::function<absl::Status()> may_open)
    : driver_(driver), store_(store), config_(config), may_open_(std::move(may_open)) {
  driver.shares()->BeginOpening();
  thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
}

void StoreKeeper::AwaitFirstTry(Duration longest_wait) {
  Duration used = CpuTimeOf(thread_);
  for (Time moved = started_; !Await(Stage::kRunning, Clock::now() + kWatchPeriod);) {
    if (const Duration now = CpuTimeOf(thread_); std::exchange(used, now) != now && !converting_)
      moved = Clock::now();
    if (Clock::now() - moved < longest_wait) continue;
    was_missed_ = true;
    if (!converting_)
      Log(Level::kError, "{} is out_of_service: its disk does not answer", store_.name());
    return;
  }
}

absl::Status StoreKeeper::Stop(Time deadline) {
  thread_.request_stop();
  return Await(Stage::kStopped, deadline) ? absl::OkStatus()
                                          : absl::DeadlineExceededError("the SSD does not answer");
}

void StoreKeeper::Reach(Stage stage) {
  const Lock lock(mutex_);
  stage_ = stage;
  changed_.NotifyAll();
}

bool StoreKeeper::Await(Stage stage, Time deadline) {
  const Lock lock(mutex_);
  while (stage_ < stage && changed_.Wait(mutex_, deadline)) {
  }
  return stage_ >= stage;
}

void StoreKeeper::Run(const std::stop_token& stop) {
  NameThisThread("kvtier-ssd");
  absl::Status logged;
  Duration wait{};
  while (true) {
    absl::Status fault = Attach(stop);
    driver_.shares()->EndOpening(fault.ok());
    if (fault.ok()) {
      Reach(Stage::kRunning);
      const Time attached = Clock::now();
      logged = absl::OkStatus();
      fault = Watch(stop);
      if (fault.ok()) break;
      if (Clock::now() - attached > kLongestWait) wait = {};
    }
    driver_.Run([&](Cache& cache) { cache.DetachStore(store_.id(), fault); });
    was_missed_ = true;
    if (std::exchange(logged, fault) != fault && !absl::IsCancelled(fault))
      Log(Level::kError, "{} is out_of_service: {}", store_.name(), Message(fault));
    Reach(Stage::kRunning);
    Close(stop);
    wait = std::clamp<Duration>(wait * 2, kShortestWait, kLongestWait);
    if (!SleepUnlessStopped(stop, wait)) break;
    driver_.shares()->BeginOpening();
  }
  Reach(Stage::kStopped);
}

absl::Status StoreKeeper::Convert(const std::stop_token& stop) {
  const std::string& directory = store_.files().directory();
  if (!IsStriped(directory)) return absl::OkStatus();
  converting_ = true;
  bool told = false;
  absl::Status status = Unstripe(directory, config_, [&] {
    if (!std::exchange(told, true)) {
      Log(Level::kInfo,
          "converting the striped SSD tier into one store for each directory; RAM serves "
          "meanwhile");
    }
    return stop.stop_requested();
  });
  converting_ = false;
  return status;
}

absl::Status StoreKeeper::Attach(const std::stop_token& stop) {
  SsdStore& files = store_.files();
  Ledger& ledger = driver_.ledger();
  KVTIER_RETURN_IF_ERROR(ledger.unread());
  KVTIER_RETURN_IF_ERROR(may_open_());
  KVTIER_RETURN_IF_ERROR(Convert(stop));
  const Time start = Clock::now();
  const ThreadUsage before = ThreadUsage::Now();
  KVTIER_RETURN_IF_ERROR(files.Open());
  driver_.MergeGenerations(ledger.ReadFormer(files.directory()));
  driver_.MergeGenerations(files.manifest().generations);
  const absl::Status recovered = driver_.Recover(store_);
  store_.RecordMaintenance(TierOp::kRead, recovered.ok(), Clock::now() - start,
                           ThreadUsage::Now() - before);
  KVTIER_RETURN_IF_ERROR(recovered);
  if (was_missed_.exchange(false)) Log(Level::kInfo, "{} is in_service", store_.name());
  if (!files.warning().empty()) Log(Level::kWarning, "{} {}", store_.name(), files.warning());
  if (const std::string slow = files.mode().fallback_reason; !slow.empty())
    Log(Level::kWarning, "{}", slow);
  // The ledger goes on by itself with what is left undone here.
  ledger.Save(GiveUpAfter(kLongestWait, stop)).IgnoreError();
  absl::Status noted = files.SaveGenerations(ledger.Copy());
  if (noted.ok()) noted = ledger.NameIn(files.directory());
  if (!noted.ok()) Log(Level::kWarning, "{}", Message(noted));
  return absl::OkStatus();
}

absl::Status StoreKeeper::Watch(const std::stop_token& stop) {
  do {
    const absl::Status room = store_.files().CheckReserve();
    driver_.Run([&](Cache& cache) { cache.SetReserve(store_.id(), room); });
    KVTIER_RETURN_IF_ERROR(store_.files().CheckIntact());
    driver_.shares()->Tend(GiveUpAfter(kLongestWait, stop));
    EraseClearedTenants(stop);
  } while (SleepUnlessStopped(stop, kWatchPeriod));
  return absl::OkStatus();
}

void StoreKeeper::EraseClearedTenants(const std::stop_token& stop) {
  const uint64_t clears = driver_.ledger().TenantClears();
  // A new clear forgets the latest failure, and so gets a try at once.
  if (store_.files().erased() == clears ||
      (Clock::now() < next_erasure_ && !store_.latest_erasure().ok()))
    return;
  bool must_wait = false;
  driver_.Run([&](Cache& cache) {
    must_wait = cache.HoldsOutdated(store_.id());
    if (must_wait) cache.EndOutdatedLeases();
  });
  if (must_wait) return;
  absl::Status status =
      driver_.Resize(store_, Reclaim::kErase, [&] { return stop.stop_requested(); });
  if (status.ok()) status = store_.files().NoteErased(clears);
  if (stop.stop_requested()) return;
  store_.NoteErasure(status);
  // Each try stops the store's writes.
  erasure_pause_ =
      status.ok() ? Duration()
                  : std::clamp<Duration>(erasure_pause_ * 2, kLongestWait, std::chrono::hours(1));
  next_erasure_ = Clock::now() + erasure_pause_;
}

void StoreKeeper::Close(const std::stop_token& stop) {
  for (bool idle = false; !idle;) {
    driver_.Run([&](Cache& cache) { idle = cache.StoreIsIdle(store_.id()); });
    if (!idle && !SleepUnlessStopped(stop, kPollPeriod)) return;
  }
  store_.files().Close();
  for (bool more = true; more; std::this_thread::sleep_for(kPauseBetweenSlices))
    driver_.Run([&](Cache& cache) { more = cache.ForgetStore(store_.id()); });
}

}  // namespace kvtier::daemon
