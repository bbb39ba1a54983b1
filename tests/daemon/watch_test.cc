// The Watch call and notes, over the socket.
#include "tests/support/checks.h"
#include "tests/support/raw_worker.h"
#include "tests/support/test_daemon.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

// Writes one position, and names only its parent.
absl::Status WriteWithNote(const RawWorker& worker, KeySpan keys, uint32_t position,
                           const std::string& note) {
  const size_t first = position == 0 ? 0 : position - 1;
  v1::WriteRequest request;
  v1::WriteBegin& begin = *request.mutable_begin();
  begin.set_worker_token(worker.attached.worker_token());
  *begin.mutable_chain() = worker.ChainOf(
      {keys.packed.substr(first * keys.key_bytes, (position + 1 - first) * keys.key_bytes),
       keys.key_bytes});
  v1::InlineSegment& segment = *begin.add_segments();
  segment.set_position(position - first);
  segment.set_size_bytes(1);
  request.set_data("x");
  if (!note.empty()) {
    begin.add_notes()->set_position(segment.position());
    begin.mutable_notes(0)->set_data(note);
  }
  v1::PublishResult result;
  return worker.Exchange("Write", request, result);
}

class Watcher {
 public:
  explicit Watcher(const RawWorker& worker)
      : stream(worker.Open("Watch", Clock::now() + std::chrono::seconds(30))) {
    v1::WatchRequest request;
    request.set_worker_token(worker.attached.worker_token());
    request.set_namespace_id(worker.namespace_id);
    stream->WriteLast(request);
  }

  v1::WatchReply Next() const {
    v1::WatchReply reply;
    REQUIRE(stream->Read(reply));
    return reply;
  }
  std::vector<v1::WatchedPosition> Snapshot(v1::Reset why) const {
    v1::WatchReply reply = Next();
    while (reply.reset() == v1::RESET_NONE) reply = Next();
    REQUIRE(reply.reset() == why);
    std::vector<v1::WatchedPosition> positions;
    for (;; reply = Next()) {
      positions.insert(positions.end(), reply.positions().begin(), reply.positions().end());
      if (reply.ends_snapshot()) return positions;
    }
  }

  const std::unique_ptr<client::Stream> stream;
};

TEST_CASE("a snapshot after a restart lists parents first, with their notes") {
  EmbeddedDaemon daemon(MiB(4), MiB(32));
  daemon.config.keep_notes = true;
  daemon.Restart();
  const KeyChain chain = ChainNamed(1, 200);
  const KeySpan keys = chain;
  {
    const RawWorker worker(daemon.config.runtime_dir);
    for (uint32_t position = keys.size(); position-- > 1;)
      Must(WriteWithNote(worker, keys, position, std::to_string(position)));
    Must(WriteWithNote(worker, keys, 0, ""));
    Must(daemon.admin().Flush());
    Must(WriteWithNote(worker, keys, 0, "0"));  // A duplicate, whose row exists already.
    Must(WriteWithNote(worker, keys, 0, "a second note"));
    CHECK_THAT(WriteWithNote(worker, keys, 0, std::string(16385, 'n')),
               IsError(Code::kInvalidArgument, "notes[0]", "16384"));
  }
  daemon.config.keep_notes = GENERATE(true, false);
  daemon.Restart();
  const RawWorker worker(daemon.config.runtime_dir);
  const std::vector<v1::WatchedPosition> positions = Watcher(worker).Snapshot(v1::RESET_START);
  REQUIRE(positions.size() == keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    REQUIRE(positions[i].key() == keys[i]);
    REQUIRE(positions[i].parent() == (i == 0 ? "" : keys[i - 1]));
    REQUIRE(positions[i].note() == (daemon.config.keep_notes ? std::to_string(i) : ""));
    REQUIRE((positions[i].on_ssd() && !positions[i].in_ram()));
  }
  if (!daemon.config.keep_notes)
    CHECK_THAT(WriteWithNote(worker, keys, 0, "n"),
               IsError(Code::kFailedPrecondition, "--keep-notes"));
}

TEST_CASE(
    "a watch follows its own namespace only, begins again after a clear, and ends with an "
    "invalidation") {
  EmbeddedDaemon daemon(MiB(4), MiB(32));
  daemon.Restart();
  const RawWorker worker(daemon.config.runtime_dir);
  const Watcher watcher(worker);
  CHECK(watcher.Snapshot(v1::RESET_START).empty());
  Must(WriteWithNote(RawWorker(daemon.config.runtime_dir, "stranger"), ChainNamed(2, 1), 0, ""));
  const KeyChain own = ChainNamed(1, 1);
  Must(WriteWithNote(worker, own, 0, ""));
  const v1::WatchReply change = watcher.Next();
  REQUIRE(change.positions_size() == 1);
  CHECK(change.positions(0).key() == own.packed);
  CHECK(change.positions(0).in_ram());

  Must(daemon.admin().Clear(""));
  CHECK(watcher.Snapshot(v1::RESET_MASS_CHANGE).empty());
  Must(daemon.admin().Invalidate("test"));
  v1::WatchReply none;
  CHECK_FALSE(watcher.stream->Read(none));
  CHECK_THAT(watcher.stream->Finish(), IsError(Code::kFailedPrecondition, "invalidated"));
}

}  // namespace
}  // namespace kvtier
