#pragma once

#include <map>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "storage/ssd/ssd_config.h"

namespace kvtier {

// Sees every read, write and sync of a store's data file and, through a SQLite VFS, of its index
// and log. It can fail any one of them, and it keeps a journal from which a power loss at any
// moment can be staged. One exists at a time, and it must outlive the store.
class TappedDisk {
 public:
  enum class Fault { kNoSpace, kIoError, kShort };

  TappedDisk();
  ~TappedDisk();
  TappedDisk(const TappedDisk&) = delete;
  TappedDisk& operator=(const TappedDisk&) = delete;

  void InstallIn(SsdConfig& config);

  // The call with this number, counted from zero, fails once.
  void FailCall(size_t number, Fault fault);
  size_t calls() const;

  // Moments count the journal's events.
  size_t now() const;
  // Just before each sync ended, and just after.
  std::vector<size_t> SyncPoints() const;
  // The files by name. Each change that no sync had covered by then is lost, whole or torn by
  // sectors, and those that stay land in any order.
  std::map<std::string, std::string> AfterPowerLoss(size_t moment, std::mt19937& random) const;

 private:
  class Backend;
  struct Vfs;

  struct Event {
    enum class Kind { kWrite, kResize, kSync };
    Kind kind;
    std::string file;
    uint64_t offset = 0;  // For kResize, the new length.
    std::string bytes;
    size_t began = 0;
    size_t ended = SIZE_MAX;
  };

  std::optional<Fault> NextCall();
  size_t Begin(Event event);
  void End(size_t event);

  mutable Mutex mutex_;
  std::vector<Event> journal_ ABSL_GUARDED_BY(mutex_);
  size_t now_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t calls_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t failing_call_ ABSL_GUARDED_BY(mutex_) = SIZE_MAX;
  Fault fault_ ABSL_GUARDED_BY(mutex_) = Fault::kIoError;
};

}  // namespace kvtier
