#include "daemon/remote/uploader.h"

#include "base/errors.h"
#include "daemon/cache/hit_rules.h"
#include "daemon/waiting.h"

namespace kvtier::daemon {
namespace {

constexpr size_t kMostQueuedPrompts = 1024;
constexpr Bytes kMostQueuedKeys = MiB(16);
constexpr size_t kObjectsInAQuestion = 128;
constexpr std::chrono::milliseconds kLookAtLinkEvery{100};
// How far uploads may run ahead of their rate after a pause.
constexpr std::chrono::milliseconds kUploadBurst{100};

}  // namespace

// The uploads of one prompt.
struct Uploader::Batch {
  SharedPrompt prompt;
  std::unique_ptr<LocalCache::Opened> opened;
  std::atomic<bool> has_failed = false;
};

Uploader::Uploader(const RemoteConfig& config, ObjectStore& store, RemoteLink& link,
                   LocalCache& local)
    : config_(config),
      store_(store),
      link_(link),
      local_(local),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

Uploader::~Uploader() {
  thread_.request_stop();
  changed_.NotifyAll();
  thread_.join();
  senders_.Join();
}

void Uploader::Offer(SharedPrompt prompt, Occasion occasion) {
  if (config_.upload_rate == Bytes(0)) return;
  const Lock lock(mutex_);
  // Hits get only a part of the queue, so that they cannot push out what is new.
  if (occasion == Occasion::kHit &&
      (queue_.size() >= kMostQueuedPrompts / 4 || queued_keys_ >= kMostQueuedKeys / 4))
    return;
  queued_keys_ += Bytes(queue_.emplace_back(std::move(prompt)).keys.packed.size());
  for (; queue_.size() > kMostQueuedPrompts || queued_keys_ > kMostQueuedKeys; queue_.pop_front()) {
    queued_keys_ -= Bytes(queue_.front().keys.packed.size());
    link_.Count(RemoteEvent::kUploadDropped);
  }
  changed_.NotifyAll();
}

size_t Uploader::Pending() const { return queue_.size() + (is_sharing_ ? 1 : 0) + sending_.size(); }

size_t Uploader::pending() const {
  const Lock lock(mutex_);
  return Pending();
}

void Uploader::AwaitIdle(Time deadline) {
  const Lock lock(mutex_);
  while (Pending() > 0 && link_.Check().ok() && Clock::now() < deadline)
    changed_.Wait(mutex_, Clock::now() + kLookAtLinkEvery);
}

void Uploader::Run(const std::stop_token& stop) {
  NameThisThread("kvtier-share");
  while (true) {
    SharedPrompt prompt;
    {
      const Lock lock(mutex_);
      is_sharing_ = false;
      changed_.NotifyAll();
      while (!stop.stop_requested() && (queue_.empty() || !link_.Check().ok()))
        changed_.Wait(mutex_, Clock::now() + kLookAtLinkEvery);
      if (stop.stop_requested()) return;
      prompt = std::move(queue_.front());
      queue_.pop_front();
      queued_keys_ -= Bytes(prompt.keys.packed.size());
      is_sharing_ = true;
    }
    const auto batch = std::make_shared<Batch>();
    batch->prompt = std::move(prompt);
    if (!Share(batch, stop).ok()) GiveUp(*batch);
  }
}

void Uploader::GiveUp(Batch& batch) {
  if (!batch.has_failed.exchange(true)) link_.Count(RemoteEvent::kUploadDropped);
}

absl::Status Uploader::Share(const std::shared_ptr<Batch>& batch, const std::stop_token& stop) {
  KVTIER_ASSIGN_OR_RETURN(batch->opened, local_.Open(batch->prompt));
  const Survey& survey = batch->opened->survey;
  const std::vector<Group>& groups = batch->prompt.space.shape.groups;
  const uint32_t length = batch->prompt.keys.size();
  std::vector<SegmentPlace> stored;
  Work fetch;  // What a hit on the whole prompt would take.
  for (uint32_t position = 0; position < length; ++position) {
    for (uint32_t slot = 0; slot < survey.slots.size(); ++slot) {
      const Bytes size = survey.SizeAt(position, slot);
      if (size == Bytes(0)) continue;
      stored.push_back({position, slot});
      if (position >= FirstNeeded(groups[survey.slots[slot].group], 0, length)) fetch += {1, size};
    }
  }
  if (stored.empty()) return absl::OkStatus();
  const double prefill = batch->prompt.SecondsToCompute(0, stored.back().position + 1);
  if (!link_.IsWorthFetching(fetch, config_.connections, prefill)) {
    link_.Count(RemoteEvent::kUploadDeclined);
    return absl::OkStatus();
  }
  for (std::span<const SegmentPlace> rest = stored; !rest.empty();) {
    const size_t count = std::min(rest.size(), kObjectsInAQuestion);
    KVTIER_RETURN_IF_ERROR(ShareSome(batch, rest.first(count), stop));
    rest = rest.subspan(count);
  }
  return absl::OkStatus();
}

absl::Status Uploader::ShareSome(const std::shared_ptr<Batch>& batch,
                                 std::span<const SegmentPlace> places,
                                 const std::stop_token& stop) {
  std::vector<SegmentPlace> asked;
  std::vector<std::string> names;
  for (const SegmentPlace place : places) {
    std::string name = batch->prompt.IdOf(place).Name();
    if (const Lock lock(mutex_); sending_.contains(name)) continue;
    asked.push_back(place);
    names.push_back(std::move(name));
  }
  const absl::StatusOr<std::vector<bool>> found = store_.Has(names);
  if (!found.ok()) link_.Break(found.status());
  KVTIER_RETURN_IF_ERROR(found.status());
  for (size_t i = 0; i < asked.size(); ++i) {
    if ((*found)[i]) continue;
    const Bytes size = batch->opened->survey.SizeAt(asked[i].position, asked[i].slot);
    if (batch->has_failed || !AwaitTurn(names[i], size, stop))
      return absl::AbortedError("the rest of the prompt is not uploaded");
    senders_.Post([this, batch, place = asked[i], name = names[i]] {
      if (!Upload(*batch, place, name).ok()) GiveUp(*batch);
      const Lock lock(mutex_);
      sending_.erase(name);
      changed_.NotifyAll();
    });
  }
  return absl::OkStatus();
}

bool Uploader::AwaitTurn(const std::string& name, Bytes size, const std::stop_token& stop) {
  const Time now = Clock::now();
  if (next_turn_ > now && !SleepUnlessStopped(stop, next_turn_ - now)) return false;
  next_turn_ = std::max<Time>(next_turn_, now - kUploadBurst) +
               FromSeconds(static_cast<double>(size.count()) /
                           static_cast<double>(config_.upload_rate.count()));
  const Lock lock(mutex_);
  while (sending_.size() >= most_sending_) changed_.Wait(mutex_);
  if (stop.stop_requested()) return false;
  sending_.insert(name);
  return true;
}

absl::Status Uploader::Upload(const Batch& batch, SegmentPlace place, const std::string& name) {
  KVTIER_RETURN_IF_ERROR(link_.Check());
  KVTIER_ASSIGN_OR_RETURN(const auto loan, local_.Borrow(*batch.opened, place));
  const Time start = Clock::now();
  const Arena& arena = local_.driver().arena();
  const ObjectId id = batch.prompt.IdOf(place);
  const std::string header =
      id.Encode({loan->size, static_cast<uint32_t>(loan->note.size()),
                 id.Checksum(loan->note, loan->size, arena.at(Bytes(0)), loan->extents)});
  std::vector<std::string_view> pieces = {header, loan->note};
  ExtentCursor(loan->extents).Consume(loan->size, [&](Extent piece) {
    pieces.emplace_back(reinterpret_cast<const char*>(arena.at(piece.offset)), piece.size.count());
  });
  absl::Status status = store_.Put(name, pieces, [&] { return loan->IsIntact(); });
  if (absl::IsCancelled(status) || absl::IsAborted(status)) return status;
  local_.driver().meter().RecordRemote(
      TierOp::kWrite, status.ok() ? std::optional(Clock::now() - start) : std::nullopt, loan->size);
  link_.NoteUpload(status);
  faults_.Note("an upload to the shared store failed", status);
  // Its tenant may have been cleared meanwhile, and even a write that has failed may have arrived.
  if (!loan->IsIntact()) store_.Delete(name).IgnoreError();
  return status;
}

}  // namespace kvtier::daemon
