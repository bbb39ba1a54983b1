#include "client/cli/record.h"

#include <fmt/format.h>

#include <csignal>
#include <cstdio>
#include <thread>

#include "base/errors.h"

namespace kvtier {
namespace {

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  return signals;
}

void CancelWhenDue(const std::stop_token& done, Time deadline, client::Canceller& canceller) {
  const sigset_t signals = StopSignals();
  const timespec poll{.tv_nsec = 50'000'000};
  while (!done.stop_requested() && Clock::now() < deadline &&
         sigtimedwait(&signals, nullptr, &poll) < 0) {
  }
  canceller.Cancel();
}

}  // namespace

void BlockStopSignals() {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

absl::Status Record(const Admin& admin, const RecordOptions& options) {
  client::Canceller canceller;
  const std::jthread watcher(
      CancelWhenDue,
      options.seconds == 0 ? Time::max() : Clock::now() + std::chrono::seconds(options.seconds),
      std::ref(canceller));
  const std::unique_ptr<client::Stream> stream = admin.Record(options.model, canceller);
  v1::RecordReply reply;
  if (!stream->Read(reply)) return stream->Finish();

  const std::unique_ptr<FILE, int (*)(FILE*)> file(
      options.path == "-" ? stdout : std::fopen(options.path.c_str(), "wx"),
      options.path == "-" ? std::fflush : std::fclose);
  if (!file) return SystemError(errno, "cannot create {}", options.path);
  fmt::print(stderr, "Recording; Ctrl-C stops.\n");

  uint64_t written = 0;
  const auto wants_more = [&] { return options.requests == 0 || written < options.requests; };
  while (wants_more() && stream->Read(reply)) {
    std::string lines;
    for (auto next = reply.requests().begin(); next != reply.requests().end() && wants_more();
         ++next, ++written) {
      lines += fmt::format(
          R"({{"timestamp": {:.3f}, "input_length": {}, "output_length": 0, "hash_ids": [{}]}})"
          "\n",
          next->seconds() * 1e3, reply.tokens_per_segment() * next->ids_size(),
          fmt::join(next->ids(), ", "));
    }
    if (std::fputs(lines.c_str(), file.get()) < 0 || std::fflush(file.get()) != 0)
      return SystemError(errno, "cannot write {}", options.path);
  }
  fmt::print(stderr, "Recorded {} requests.\n", written);
  if (written > 0)
    fmt::print(stderr, "Read them with --block-tokens {}.\n", reply.tokens_per_segment());
  if (reply.left_out() > 0)
    fmt::print(stderr, "Left out {} with another block size; record those with --model.\n",
               reply.left_out());
  return !wants_more() || canceller.cancelled() ? absl::OkStatus() : stream->Finish();
}

}  // namespace kvtier
