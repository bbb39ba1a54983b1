#include "daemon/remote/generation_exchange.h"

#include "base/errors.h"
#include "base/sha256.h"
#include "base/thread_pool.h"
#include "daemon/ledger.h"
#include "daemon/remote/object_format.h"
#include "daemon/waiting.h"
#include "storage/ssd/checksum.h"

namespace kvtier::daemon {
namespace {

constexpr std::chrono::seconds kExchangePeriod{1};
constexpr std::string_view kRecordMagic = "KVTGEN1\n";

// A damaged record counts as lost.
Generations MergeRecords(const ObjectStore::Records& records) {
  Generations merged;
  for (const auto& [id, record] : records) {
    std::string_view bytes = record;
    if (!StripChecksum(bytes) || !bytes.starts_with(kRecordMagic)) continue;
    merged.Merge(Generations::Decode(bytes.substr(kRecordMagic.size())).value_or(Generations()));
  }
  return merged;
}

}  // namespace

GenerationExchange::GenerationExchange(ObjectStore& store, RemoteLink& link, Driver& driver,
                                       std::stop_token stop)
    : store_(store), link_(link), driver_(driver), stop_(std::move(stop)) {
  Exchange().IgnoreError();
  thread_ = std::thread([this] {
    NameThisThread("kvtier-remote");
    while (SleepUnlessStopped(stop_, kExchangePeriod)) Exchange().IgnoreError();
  });
}

GenerationExchange::~GenerationExchange() { thread_.join(); }

absl::Status GenerationExchange::Exchange() {
  const Lock lock(mutex_);
  absl::Status status = TryExchange();
  if (status.ok()) return status;
  link_.Break(status);
  driver_.meter().RecordRemote(TierOp::kRead, std::nullopt, {});
  return status;
}

absl::Status GenerationExchange::TryExchange() {
  const std::string collection(kGenerationRecords);
  const Time began = Clock::now();
  KVTIER_ASSIGN_OR_RETURN(const ObjectStore::Records records, store_.ReadRecords(collection));
  const Duration reading = Clock::now() - began;
  Generations shared = MergeRecords(records);
  if (driver_.MergeGenerations(shared))
    Log(Level::kInfo, "applied an invalidate or a clear from the shared store");
  has_read_ = true;

  const bool has_news = shared.Merge(driver_.ledger().Copy());
  if (has_news || records.size() > 1) {
    const std::string record = WithChecksum(std::string(kRecordMagic) + shared.Encode());
    const std::string id = HexOfDigest(Sha256(record), 16);
    const absl::Status written = store_.PutRecord(collection, id, record);
    if (has_news) KVTIER_RETURN_IF_ERROR(Within("writing the record of invalidations", written));
    for (const auto& [merged, unused] : records) {
      if (written.ok() && merged != id) store_.DeleteRecord(collection, merged).IgnoreError();
    }
  }
  link_.NoteExchange(began, reading);
  return absl::OkStatus();
}

}  // namespace kvtier::daemon
