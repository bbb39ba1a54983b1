#include "daemon/transfer/ssd_keeper.h"

#include <pthread.h>

#include "base/errors.h"
#include "daemon/ledger.h"
#include "daemon/waiting.h"
#include "storage/ssd/ssd_store.h"

namespace kvtier::daemon {
namespace {

constexpr std::chrono::milliseconds kWatchPeriod{200};
constexpr std::chrono::milliseconds kPollPeriod{10};
// The core's lock is not fair, so those who wait for it need a moment to take it.
constexpr std::chrono::microseconds kPauseBetweenSlices{100};
// Also lets a clean-up job finish deleting before the files are made again.
constexpr std::chrono::seconds kShortestWait{1};
constexpr std::chrono::seconds kLongestWait{8};

Duration CpuTimeOf(std::jthread& thread) {
  clockid_t clock{};
  timespec time{};
  if (pthread_getcpuclockid(thread.native_handle(), &clock) == 0) clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

SsdKeeper::SsdKeeper(Driver& driver, std::vector<std::string> directories, Duration patience)
    : driver_(driver),
      store_(*driver.ssd()),
      directories_(std::move(directories)),
      patience_(patience),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {
  Duration used = CpuTimeOf(thread_);
  for (Time moved = Clock::now(); !Await(Stage::kRunning, Clock::now() + kWatchPeriod);) {
    if (const Duration now = CpuTimeOf(thread_); std::exchange(used, now) != now)
      moved = Clock::now();
    if (Clock::now() - moved < patience) continue;
    was_missed_ = true;
    Log(Level::kError, "the SSD tier is out_of_service: its disk does not answer");
    break;
  }
}

absl::Status SsdKeeper::Stop(Time deadline) {
  thread_.request_stop();
  return Await(Stage::kStopped, deadline) ? absl::OkStatus()
                                          : absl::DeadlineExceededError("the SSD does not answer");
}

void SsdKeeper::Reach(Stage stage) {
  const Lock lock(mutex_);
  stage_ = stage;
  changed_.NotifyAll();
}

bool SsdKeeper::Await(Stage stage, Time deadline) {
  const Lock lock(mutex_);
  while (stage_ < stage && changed_.Wait(mutex_, deadline)) {
  }
  return stage_ >= stage;
}

void SsdKeeper::Run(const std::stop_token& stop) {
  NameThisThread("kvtier-ssd");
  absl::Status logged;
  Duration wait{};
  do {
    absl::Status fault = Attach(stop);
    if (fault.ok()) {
      Reach(Stage::kRunning);
      const Time attached = Clock::now();
      logged = absl::OkStatus();
      fault = Watch(stop);
      if (fault.ok()) break;
      if (Clock::now() - attached > kLongestWait) wait = {};
    }
    driver_.Run([&](Cache& cache) { cache.DetachSsd(fault); });
    was_missed_ = true;
    if (std::exchange(logged, fault) != fault)
      Log(Level::kError, "the SSD tier is out_of_service: {}", Message(fault));
    Reach(Stage::kRunning);
    Close(stop);
    wait = std::clamp<Duration>(wait * 2, kShortestWait, kLongestWait);
  } while (SleepUnlessStopped(stop, wait));
  Reach(Stage::kStopped);
}

absl::Status SsdKeeper::Attach(const std::stop_token& stop) {
  const Time start = Clock::now();
  const ThreadUsage before = ThreadUsage::Now();
  Ledger& ledger = driver_.ledger();
  KVTIER_RETURN_IF_ERROR(ledger.unread());
  KVTIER_RETURN_IF_ERROR(store_.Open());
  for (const std::string& directory : directories_)
    driver_.MergeGenerations(ledger.ReadFormer(directory));
  driver_.MergeGenerations(store_.manifest().generations);
  KVTIER_RETURN_IF_ERROR(driver_.RecoverSsd(start, before));
  if (was_missed_.exchange(false)) Log(Level::kInfo, "the SSD tier is in_service");
  for (const std::string& warning : {store_.warning(), store_.mode().fallback_reason}) {
    if (!warning.empty()) Log(Level::kWarning, "{}", warning);
  }
  // The ledger and the core go on by themselves with what is left undone here.
  const auto give_up = [&, deadline = Clock::now() + patience_] {
    return stop.stop_requested() || Clock::now() >= deadline;
  };
  ledger.Save(give_up).IgnoreError();
  absl::Status noted = store_.SaveGenerations(ledger.Copy());
  for (const std::string& directory : directories_) {
    if (noted.ok()) noted = ledger.NameIn(directory);
  }
  if (!noted.ok()) Log(Level::kWarning, "{}", Message(noted));
  if (const absl::Status sized = driver_.ApplySsdBudget(false, give_up); !sized.ok())
    Log(Level::kWarning, "the SSD tier is not within its budget yet: {}", Message(sized));
  return absl::OkStatus();
}

absl::Status SsdKeeper::Watch(const std::stop_token& stop) {
  do {
    const absl::Status room = store_.CheckReserve();
    driver_.Run([&](Cache& cache) { cache.SetSsdReserve(room); });
    KVTIER_RETURN_IF_ERROR(store_.CheckIntact());
  } while (SleepUnlessStopped(stop, kWatchPeriod));
  return absl::OkStatus();
}

void SsdKeeper::Close(const std::stop_token& stop) {
  for (bool idle = false; !idle;) {
    driver_.Run([&](Cache& cache) { idle = cache.SsdIsIdle(); });
    if (!idle && !SleepUnlessStopped(stop, kPollPeriod)) return;
  }
  store_.Close();
  for (bool more = true; more; std::this_thread::sleep_for(kPauseBetweenSlices))
    driver_.Run([&](Cache& cache) { more = cache.ForgetSsd(); });
}

}  // namespace kvtier::daemon
