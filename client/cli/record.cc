#include "client/cli/record.h"

#include <fmt/format.h>

#include <algorithm>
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

// Mooncake's fields, and then ours. A cost that is not known yet is left out.
std::string TraceLine(const v1::RecordedRequest& request, uint64_t block_tokens) {
  // A daemon of an earlier release counts no tail.
  const uint64_t input =
      request.input_tokens() > 0 ? request.input_tokens() : block_tokens * request.ids_size();
  std::string line = fmt::format(
      R"({{"timestamp": {:.3f}, "input_length": {}, "output_length": 0, "hash_ids": [{}], )"
      R"("block_tokens": {}, "kvtier_namespace": {})",
      request.seconds() * 1e3, input, fmt::join(request.ids(), ", "), block_tokens,
      request.namespace_number());
  if (request.position_bytes() > 0) {
    line += fmt::format(R"(, "bytes_per_token": {})",
                        std::max<uint64_t>(request.position_bytes() / block_tokens, 1));
  }
  if (request.prefill_seconds() > 0) {
    const auto microseconds = [](double seconds) {
      return std::clamp(seconds * 1e6, 0.001, 3.6e9);
    };
    line += fmt::format(R"(, "prefill_us": {:.3f}, "prefill_us_at_32k": {:.3f})",
                        microseconds(request.prefill_seconds()),
                        microseconds(request.prefill_seconds_at_32k()));
  }
  return line + "}\n";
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
  bool has_size = false;
  bool has_prefill = false;
  const auto wants_more = [&] { return options.requests == 0 || written < options.requests; };
  while (wants_more() && stream->Read(reply)) {
    std::string lines;
    for (auto next = reply.requests().begin(); next != reply.requests().end() && wants_more();
         ++next, ++written) {
      lines += TraceLine(*next, reply.tokens_per_segment());
      has_size = has_size || next->position_bytes() > 0;
      has_prefill = has_prefill || next->prefill_seconds() > 0;
    }
    if (std::fputs(lines.c_str(), file.get()) < 0 || std::fflush(file.get()) != 0)
      return SystemError(errno, "cannot write {}", options.path);
  }
  fmt::print(stderr, "Recorded {} requests.\n", written);
  if (written > 0 && !has_size)
    fmt::print(stderr, "No KV was stored, so simulate them with your model's --bytes-per-token.\n");
  if (written > 0 && !has_prefill)
    fmt::print(stderr, "No prefill was reported, so simulate them with your --prefill-us.\n");
  if (reply.left_out() > 0)
    fmt::print(stderr, "Left out {} with another block size; record those with --model.\n",
               reply.left_out());
  return !wants_more() || canceller.cancelled() ? absl::OkStatus() : stream->Finish();
}

}  // namespace kvtier
