// The total rate of many workers that restore at once, against one worker with the same requests.
#include <cstring>
#include <deque>
#include <future>

#include "base/errors.h"
#include "bench/harness/payload.h"
#include "bench/harness/worker.h"
#include "bench/speed/speed.h"

namespace kvtier::bench {
namespace {

constexpr size_t kPrompts = 64;
constexpr uint32_t kPromptLength = 16;
constexpr std::array<size_t, 3> kCrowds = {4, 16, kPrompts};

// Each worker is a thread with a connection and a region of its own. The regions all cover the same
// memory, in which each prompt has its own blocks.
class Crowd {
 public:
  Crowd(TempDir dir, SharedMemory memory)
      : segment_(Bytes(memory.bytes().size()) / (kPrompts * kPromptLength)),
        own_{std::move(dir),
             std::move(memory),
             Tokens(256),
             {kPrompts * kPromptLength, {{.block_stride = segment_, .run = segment_}}}} {}

  absl::Status Start() {
    const Bytes ram = Bytes(own_.memory.bytes().size()) * 2;
    KVTIER_RETURN_IF_ERROR(
        own_.Restart({"--ram", SizeFlag(ram), "--ssd", "0", "--policy", "lru"}).status());
    for (size_t prompt = 0; prompt < kPrompts; ++prompt) {
      Worker& worker = workers_.emplace_back(ClientOptions{.runtime_dir = own_.dir / "run"});
      KVTIER_RETURN_IF_ERROR(worker.Open("bench", own_.per_segment));
      KVTIER_ASSIGN_OR_RETURN(regions_.emplace_back(),
                              worker.client.Register({own_.memory.buffer()}, own_.layout));
      keys_.push_back(NumberedChain(prompt, kPromptLength));
      FillPayload("prompt", prompt, BytesOf(prompt));
      KVTIER_RETURN_IF_ERROR(worker.Publish(keys_.back(), Place(prompt, prompt)));
    }
    return own_.running->AwaitIdle().status();
  }

  absl::StatusOr<Sample> Restore(size_t workers) {
    std::memset(own_.memory.bytes().data(), 0, own_.memory.bytes().size());
    std::promise<void> go;
    const std::shared_future<void> gone = go.get_future();
    std::vector<std::future<absl::Status>> running;
    running.reserve(workers);
    for (size_t worker = 0; worker < workers; ++worker) {
      running.push_back(std::async(std::launch::async, [=, this] {
        gone.wait();
        absl::Status status;
        for (size_t prompt = worker; prompt < kPrompts; prompt += workers)
          status.Update(workers_[worker].Load(keys_[prompt], Tier::kRam, Place(prompt, worker)));
        return status;
      }));
    }
    KVTIER_ASSIGN_OR_RETURN(const Sample sample, TimeIt(&own_.running->process, [&] {
                              go.set_value();
                              absl::Status status;
                              for (std::future<absl::Status>& worker : running)
                                status.Update(worker.get());
                              return status;
                            }));
    for (size_t prompt = 0; prompt < kPrompts; ++prompt) {
      if (!IsPayload("prompt", prompt, BytesOf(prompt)))
        return Error(Code::kDataLoss, "prompt {} was not restored right", prompt);
    }
    return sample;
  }

  Bytes segment() const { return segment_; }

 private:
  std::vector<Placement> Place(size_t prompt, size_t worker) const {
    std::vector<Placement> placements;
    for (uint32_t position = 0; position < kPromptLength; ++position) {
      const auto block = static_cast<uint32_t>(prompt * kPromptLength + position);
      placements.push_back({position, 0, regions_[worker], {.blocks = {block}}});
    }
    return placements;
  }

  std::span<std::byte> BytesOf(size_t prompt) const {
    const size_t size = segment_.count() * kPromptLength;
    return own_.memory.bytes().subspan(prompt * size, size);
  }

  const Bytes segment_;
  OwnDaemon own_;
  std::deque<Worker> workers_;
  std::vector<Region> regions_;  // By worker.
  std::vector<KeyChain> keys_;   // By prompt.
};

}  // namespace

absl::Status MeasureManyWorkers(const TempDir& parent, const SpeedOptions& options,
                                SpeedReport& report) {
  KVTIER_ASSIGN_OR_RETURN(TempDir dir, TempDir::Create(parent.path()));
  KVTIER_ASSIGN_OR_RETURN(SharedMemory memory, SharedMemory::Create(options.prefix));
  Crowd crowd(std::move(dir), std::move(memory));
  KVTIER_RETURN_IF_ERROR(crowd.Start());
  for (const size_t workers : kCrowds) {
    KVTIER_RETURN_IF_ERROR(report.Add(
        {.name = std::string(kManyWorkers),
         .segment = crowd.segment(),
         .variant = fmt::format("{} workers", workers)},
        [&] { return crowd.Restore(workers); }, [&] { return crowd.Restore(1); }));
  }
  return absl::OkStatus();
}

}  // namespace kvtier::bench
