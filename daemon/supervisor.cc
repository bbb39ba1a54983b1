#include "daemon/supervisor.h"

#include <pthread.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "base/errors.h"
#include "base/thread_pool.h"
#include "daemon/daemon.h"

namespace kvtier::daemon {
namespace {

using std::chrono::microseconds;

constexpr std::chrono::milliseconds kStartPeriod{500};
// How long a start may stand still, as it does while it waits for the disk.
constexpr std::chrono::seconds kStartExtension{60};
constexpr std::chrono::seconds kStatusPeriod{5};

std::string Extension(Duration time) {
  return fmt::format("EXTEND_TIMEOUT_USEC={}", std::chrono::ceil<microseconds>(time).count());
}

Duration Read(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

Supervisor::Supervisor() {
  if (std::getenv("NOTIFY_SOCKET") == nullptr) return;
  clockid_t starter{};
  KVTIER_INVARIANT(pthread_getcpuclockid(pthread_self(), &starter) == 0);
  thread_ = std::jthread([this, starter] {
    NameThisThread("kvtier-notify");
    ExtendStart(starter);
    Watch();
  });
}

Supervisor::~Supervisor() {
  const Lock lock(mutex_);
  ended_ = true;
  changed_.NotifyAll();
}

void Supervisor::ExtendStart(clockid_t starter) {
  const Lock lock(mutex_);
  for (Duration used{}; daemon_ == nullptr && !ended_;) {
    if (const Duration now = Read(starter); std::exchange(used, now) != now)
      Notify(StatusLine() + "\n" + Extension(kStartExtension));
    changed_.Wait(mutex_, Clock::now() + kStartPeriod);
  }
}

void Supervisor::Watch() {
  uint64_t watchdog_us = 0;
  const bool watched = sd_watchdog_enabled(0, &watchdog_us) > 0;
  // A pause and a slow check together still feed it in time.
  const Duration limit = watched ? Duration(microseconds(watchdog_us)) : 4 * kStatusPeriod;
  Daemon* daemon = [this] {
    const Lock lock(mutex_);
    return daemon_;
  }();
  for (bool was_alive = true; Pause(std::min<Duration>(limit / 4, kStatusPeriod));) {
    // An orderly stop saves what waits for the SSD. It ends in a failure, which systemd restarts.
    if (!daemon->CheckGpus().ok()) {
      kill(getpid(), SIGTERM);
      return;
    }
    const absl::Status alive = daemon->CheckAlive(Clock::now() + limit / 2);
    std::string state =
        alive.ok() ? daemon->Summary() : fmt::format("not answering: {}", Message(alive));
    const Lock lock(mutex_);
    if (ended_) return;
    if (std::exchange(was_alive, alive.ok()) != alive.ok())
      Log(alive.ok() ? Level::kInfo : Level::kError, "{}", state);
    state_ = std::move(state);
    Notify(StatusLine() + (watched && alive.ok() ? "\nWATCHDOG=1" : ""));
  }
}

bool Supervisor::Pause(Duration time) {
  const Time end = Clock::now() + time;
  const Lock lock(mutex_);
  while (!ended_ && changed_.Wait(mutex_, end)) {
  }
  return !ended_;
}

void Supervisor::Serving(Daemon& daemon) {
  std::string state = daemon.Summary();
  const Lock lock(mutex_);
  daemon_ = &daemon;
  state_ = std::move(state);
  Notify("READY=1\n" + StatusLine());
  changed_.NotifyAll();
}

void Supervisor::Reloading() {
  const Lock lock(mutex_);
  // Type=notify-reload, from systemd 253 on, wants the time.
  Notify(fmt::format("RELOADING=1\nMONOTONIC_USEC={}",
                     std::chrono::floor<microseconds>(Read(CLOCK_MONOTONIC)).count()));
}

void Supervisor::Reloaded(const Daemon& daemon) {
  std::string state = daemon.Summary();
  const Lock lock(mutex_);
  state_ = std::move(state);
  Notify("READY=1\n" + StatusLine());
}

void Supervisor::Stopping(Duration time) {
  const Lock lock(mutex_);
  Notify("STOPPING=1\nSTATUS=stopping\n" + Extension(time));
  ended_ = true;
  changed_.NotifyAll();
}

void Supervisor::Failed(std::string_view reason) {
  const Lock lock(mutex_);
  Notify("STATUS=" + OneLine(reason));
  ended_ = true;
  changed_.NotifyAll();
}

void Supervisor::Notify(const std::string& lines) const {
  if (!ended_) sd_notify(0, lines.c_str());
}

std::string Supervisor::StatusLine() const { return "STATUS=" + OneLine(state_); }

}  // namespace kvtier::daemon
