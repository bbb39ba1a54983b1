#include "tests/gpu/test_device/address_space.h"

#include <atomic>
#include <map>

namespace kvtier::gpu::test_device {
namespace {

struct Table {
  std::shared_mutex mutex;
  std::map<Address, Span> by_start;
};

Table& TheTable() {
  static auto* const table = new Table();  // Streams run until the process has gone.
  return *table;
}

Span* Find(Address address) {
  auto found = TheTable().by_start.upper_bound(address);
  if (found == TheTable().by_start.begin()) return nullptr;
  --found;
  return address - found->first < found->second.size ? &found->second : nullptr;
}

}  // namespace

Moment Now() {
  static std::atomic<Moment> clock = 0;
  return ++clock;
}

Spans::Spans() : lock_(TheTable().mutex) {}

Span* Spans::At(Address address) { return Find(address); }

Span* Spans::At(Address address, Kind kind) {
  Span* span = Find(address);
  return span != nullptr && span->kind == kind ? span : nullptr;
}

Span* Spans::StartingAt(Address address, Kind kind) {
  Span* span = At(address, kind);
  return span != nullptr && span->start == address ? span : nullptr;
}

Span* Spans::OpenedFrom(const cuda::IpcHandle& handle) {
  for (auto& [start, span] : TheTable().by_start) {
    if (span.kind == Kind::kOpened && span.physical.file->name == handle) return &span;
  }
  return nullptr;
}

bool Spans::Overlap(Address start, size_t size) {
  const auto next = TheTable().by_start.lower_bound(start);
  return Find(start) != nullptr ||
         (next != TheTable().by_start.end() && next->first - start < size);
}

void Spans::Add(Span span) {
  const Address start = span.start;
  TheTable().by_start.emplace(start, std::move(span));
}

void Spans::Remove(const Span& span) { TheTable().by_start.erase(Address{span.start}); }

WorkView::WorkView(Moment queued, bool takes_host_addresses)
    : queued_(queued), takes_host_addresses_(takes_host_addresses), lock_(TheTable().mutex) {}

char* WorkView::Resolve(Address address, size_t size, Use use) const {
  const bool is_host_address =
      address != 0 && reinterpret_cast<Address>(OnHost(address)) == address;
  if (takes_host_addresses_ && is_host_address && Find(address) == nullptr) {
    if (Find(address | kRegisteredBit) == nullptr) return OnHost(address);  // Pageable.
    address |= kRegisteredBit;
  }
  const int needed = use == Use::kWrite ? cuda::kAccessReadWrite : kAccessRead;
  for (size_t done = 0; done < size;) {
    const Span* span = Find(address + done);
    if (span != nullptr) done = span->start + span->size - address;
    if (span == nullptr || span->mapped > queued_ || (span->access & needed) != needed ||
        (span->gpu != CurrentGpu() && span->gpu != kEveryGpu) ||
        (done < size && span->kind != Kind::kChunk)) {
      Fault();
      return nullptr;
    }
  }
  return OnHost(address);
}

}  // namespace kvtier::gpu::test_device
