#include "daemon/remote/local_cache.h"

#include "base/errors.h"
#include "base/limits.h"

namespace kvtier::daemon {

absl::StatusOr<std::unique_ptr<LocalCache::Opened>> LocalCache::Open(const SharedPrompt& prompt) {
  {
    NamespaceRecord record = prompt.space;
    record.row = {};  // The namespace may have been forgotten since.
    const Lock lock(mutex_);
    KVTIER_RETURN_IF_ERROR(driver_.OpenNamespace(*worker_, record, std::nullopt));
    ++openings_[record.digest];
  }
  std::unique_ptr<Opened> opened(new Opened(*this, prompt));
  const auto look = [&](Cache& cache) -> absl::Status {
    KVTIER_RETURN_IF_ERROR(opened->CheckGeneration(cache));
    KVTIER_ASSIGN_OR_RETURN(opened->survey,
                            cache.SurveyOf(worker_->id, {prompt.space.digest, prompt.keys}));
    return absl::OkStatus();
  };
  KVTIER_RETURN_IF_ERROR(driver_.RunFor(*worker_, look));
  return opened;
}

LocalCache::Opened::~Opened() {
  const Digest& digest = prompt.space.digest;
  const Lock lock(local.mutex_);
  if (--local.openings_[digest] > 0) return;
  local.openings_.erase(digest);
  local.driver_.Run([&](Cache& cache) { cache.CloseNamespace(local.worker_->id, digest); });
}

absl::Status LocalCache::Opened::CheckGeneration(const Cache& cache) const {
  const NamespaceRecord* now = cache.RecordOf(local.worker_->id, prompt.space.digest);
  return now != nullptr && now->generation == prompt.space.generation
             ? absl::OkStatus()
             : absl::AbortedError("the namespace was cleared or invalidated");
}

absl::Status LocalCache::Opened::StartPublish(Transfer& transfer, SegmentPlace place, Bytes size,
                                              std::string_view note) const {
  // Enough to link the segments that arrive out of order. The whole chain would make a long
  // prompt's fetch take quadratic time under the core's lock.
  constexpr uint32_t kMostAncestors = 64;
  const uint32_t ancestors = std::min(place.position, kMostAncestors);
  const KeySpan keys =
      KeySpan(prompt.keys).First(place.position + 1).From(place.position - ancestors);
  const Survey::Slot& slot = survey.slots[place.slot];
  PublishCall call{.worker = local.worker_->id,
                   .chain = {prompt.space.digest, keys},
                   .shard = slot.shard,
                   .segments = {{ancestors, slot.group, size}},
                   .deadline = Clock::now() + kMaxHoldTime};
  if (!note.empty() && local.driver_.keeps_notes()) call.notes = {{ancestors, note}};
  return local.driver_.Start(transfer, [&](Cache& cache, TransferId id) -> absl::Status {
    KVTIER_RETURN_IF_ERROR(CheckGeneration(cache));
    call.transfer = id;
    return cache.StartPublish(call);
  });
}

absl::StatusOr<std::unique_ptr<LocalCache::Loan>> LocalCache::Borrow(const Opened& from,
                                                                     SegmentPlace place) {
  std::unique_ptr<Loan> loan(new Loan(*this));
  const ChainRef position{from.prompt.space.digest,
                          KeySpan(from.prompt.keys).From(place.position).First(1)};
  Transfer view(driver_, {.worker = worker_});
  const auto start = [&](Cache& cache, TransferId id) -> absl::Status {
    KVTIER_RETURN_IF_ERROR(from.CheckGeneration(cache));
    KVTIER_ASSIGN_OR_RETURN(loan->note,
                            cache.Lend(worker_->id, position, place.slot, loan->lease_));
    return cache.StartView({.transfer = id,
                            .worker = worker_->id,
                            .lease = loan->lease_,
                            .shard = from.survey.slots[place.slot].shard});
  };
  KVTIER_RETURN_IF_ERROR(driver_.Start(view, start));
  const std::optional<Transfer::Message> message = view.Next(Clock::now() + kPatience);
  if (!message) return absl::DeadlineExceededError("the SSD is busy");
  const auto& ready = std::get<ViewReady>(std::get<Event>(*message));
  if (ready.segments.empty()) return absl::NotFoundError("the segment cannot be read");
  loan->view_ = view.id();
  loan->size = ready.segments.front().ref.size;
  loan->extents = ready.segments.front().extents;
  return loan;
}

LocalCache::Loan::~Loan() {
  local_.driver_.Run([this](Cache& cache) { cache.Release(local_.worker_->id, lease_); });
}

bool LocalCache::Loan::IsIntact() const {
  bool open = false;
  local_.driver_.Run([&](Cache& cache) { open = cache.IsOpenView(local_.worker_->id, view_); });
  return open;
}

}  // namespace kvtier::daemon
