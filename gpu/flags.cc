#include "gpu/flags.h"

#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <deque>

#include "base/errors.h"
#include "base/mutex.h"
#include "base/posix.h"

namespace kvtier::gpu {
namespace {

constexpr uint32_t kWords = 16384;

struct Page {
  std::atomic_ref<uint32_t> operator[](uint32_t word) const {
    return std::atomic_ref(reinterpret_cast<uint32_t*>(mapping.data())[word]);
  }
  Address OnDevice(uint32_t word) const { return pinned.address + word * sizeof(uint32_t); }

  UniqueFd fd;
  Mapping mapping;
  Memory pinned;
};

struct Unused {
  uint32_t word;
  uint32_t value;  // What the word will be once every stream is through with it.
};

struct Words {
  Mutex mutex;
  std::unique_ptr<const Page> page;  // Set once, before any Flag exists.
  std::deque<Unused> unused ABSL_GUARDED_BY(mutex);
};

Words& AllWords() {
  static auto* const words = new Words();
  return *words;
}

absl::StatusOr<std::unique_ptr<const Page>> CreatePage(const Device& device) {
  const Bytes size = Bytes(sizeof(uint32_t)) * kWords;
  auto page = std::make_unique<Page>();
  KVTIER_ASSIGN_OR_RETURN(page->fd, CreateMemfd("kvtier-flags", size));
  if (fcntl(page->fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0)
    return SystemError(errno, "cannot seal the flags");
  KVTIER_ASSIGN_OR_RETURN(page->mapping,
                          Mapping::Create(page->fd.get(), size, Mapping::Access::kReadWrite, true));
  KVTIER_ASSIGN_OR_RETURN(page->pinned, Memory::Pin(device, {page->mapping.data(), size.count()}));
  return page;
}

}  // namespace

absl::StatusOr<int> Flag::Memfd(const Device& device) {
  Words& words = AllWords();
  const Lock lock(words.mutex);
  if (!words.page) {
    KVTIER_ASSIGN_OR_RETURN(words.page, CreatePage(device));
    for (uint32_t word = 0; word < kWords; ++word) words.unused.push_back({word, 0});
  }
  return words.page->fd.get();
}

absl::StatusOr<std::unique_ptr<Flag>> Flag::Borrow(const Device& device, uint32_t steps) {
  KVTIER_RETURN_IF_ERROR(Memfd(device).status());
  Words& words = AllWords();
  const Lock lock(words.mutex);
  const auto found = std::ranges::find_if(
      words.unused, [&](const Unused& next) { return (*words.page)[next.word] == next.value; });
  if (found == words.unused.end())
    return Error(Code::kResourceExhausted, "all {} flags are in use", kWords);
  std::unique_ptr<Flag> flag(new Flag(device, found->word, found->value, steps));
  words.unused.erase(found);
  return flag;
}

Flag::~Flag() {
  if (!left_to_stream_) Raise(steps_);
  Words& words = AllWords();
  const Lock lock(words.mutex);
  words.unused.push_back({word_, last_value()});
}

absl::Status Flag::RaiseAfter(cuda::Stream stream) {
  KVTIER_USE_DEVICE(device_);
  KVTIER_RETURN_IF_ERROR(
      KVTIER_CUDA(StreamWriteValue32, stream, AllWords().page->OnDevice(word_), last_value(), 0));
  left_to_stream_ = true;
  return absl::OkStatus();
}

void Flag::Raise(uint32_t step) {
  const std::atomic_ref<uint32_t> word = (*AllWords().page)[word_];
  if (const uint32_t value = start_ + std::min(step, steps_); !HasReached(word, value))
    word = value;
}

absl::Status Flag::HoldBack(cuda::Stream stream, uint32_t step) const {
  KVTIER_USE_DEVICE(device_);
  return KVTIER_CUDA(StreamWaitValue32, stream, AllWords().page->OnDevice(word_),
                     start_ + std::min(step, steps_), cuda::kWaitUntilReached);
}

}  // namespace kvtier::gpu
