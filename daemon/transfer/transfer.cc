#include "daemon/transfer/transfer.h"

#include "daemon/transfer/driver.h"

namespace kvtier::daemon {

bool IsLast(const Event& event) {
  return std::holds_alternative<LoadFinished>(event) || std::holds_alternative<ViewReady>(event) ||
         std::holds_alternative<PublishFinished>(event) ||
         std::holds_alternative<FlushFinished>(event);
}

Transfer::~Transfer() {
  if (id_ == TransferId{} || ended_) return;
  if (!options_.worker) {
    driver_.StopWaitingForFlush(*this);
    return;
  }
  driver_.Run([this](Cache& cache) { cache.Cancel(id_); });
  while (!ended_) {
    const std::optional<Message> message = Next(Time::max());
    if (const auto* copy = std::get_if<OwnCopy>(&*message))
      driver_.FinishOwnCopy(*this, *copy, std::nullopt);
  }
}

std::optional<Transfer::Message> Transfer::Next(Time deadline) {
  const Lock lock(mutex_);
  while (messages_.empty()) {
    if (!posted_.Wait(mutex_, deadline)) return std::nullopt;
  }
  Message message = std::move(messages_.front());
  messages_.pop_front();
  const auto* event = std::get_if<Event>(&message);
  ended_ = event != nullptr && IsLast(*event);
  return message;
}

void Transfer::Post(Message message) {
  const auto is_progress = [](const Message& any) {
    return std::get_if<LoadProgress>(std::get_if<Event>(&any)) != nullptr;
  };
  if (is_progress(message) && !options_.wants_progress) return;
  // Notifying under the lock matters: the reader may destroy this as soon as it has the message.
  const Lock lock(mutex_);
  if (!messages_.empty() && is_progress(messages_.back())) messages_.pop_back();
  messages_.push_back(std::move(message));
  posted_.NotifyOne();
}

void Transfer::NoteCopy(const absl::Status& status, const Timings& timings) {
  const Lock lock(mutex_);
  device_error_.Update(status);
  timings_.Add(timings);
}

absl::Status Transfer::device_error() const {
  const Lock lock(mutex_);
  return device_error_;
}

Timings Transfer::timings() const {
  const Lock lock(mutex_);
  return timings_;
}

}  // namespace kvtier::daemon
