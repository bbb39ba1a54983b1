#pragma once

#include <functional>
#include <string>

#include "daemon/cache/orders.h"
#include "daemon/telemetry/meter.h"
#include "daemon/transfer/fault_log.h"
#include "storage/ssd/ssd_store.h"

namespace kvtier::daemon {

// Carries out the core's orders for one store, on that store's own ring and threads. It meters each
// order, and reports the result.
//
// Thread-safe.
class StoreRunner {
 public:
  using Report = std::function<void(const OrderDone&)>;

  // Touches no disk. `memory` is the start of the RAM tier.
  StoreRunner(StoreId id, const SsdConfig& config, std::byte* memory, CopyThreads& cpu,
              Meter& meter, Report report);

  // Whether the job gets a report of its own. Index changes are answered by commits instead.
  static bool IsAnswered(const StoreJob& job) {
    return !std::holds_alternative<ChangeIndex>(job) && !std::holds_alternative<CommitIndex>(job);
  }
  // Reads and writes may wait for the next files().Dispatch(), so that neighbours merge.
  void Execute(StoreJob job);
  // Meters work on the index, which no order stands for.
  void RecordMaintenance(TierOp op, bool succeeded, Duration time, const ThreadUsage& usage);

  StoreId id() const { return id_; }
  // For messages: "the SSD tier", or "the SSD store in DIR" if there are several.
  const std::string& name() const { return name_; }
  SsdStore& files() { return files_; }

  // The result of the latest try to erase cleared tenants' remains.
  void NoteErasure(const absl::Status& status);
  absl::Status latest_erasure() const;

 private:
  void Execute(ReadSegment order);
  void Execute(WriteSegment order);
  void LogFault(std::string_view what, const absl::Status& status);

  const StoreId id_;
  const std::string name_;
  Meter& meter_;
  const Report report_;
  FaultLog faults_;
  mutable Mutex mutex_;
  absl::Status latest_erasure_ ABSL_GUARDED_BY(mutex_);
  SsdStore files_;
};

}  // namespace kvtier::daemon
