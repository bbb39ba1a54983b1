#include "bench/speed/plain_copy.h"

#include <algorithm>
#include <thread>

#include "storage/copy_threads.h"

namespace kvtier::bench {

// Each thread takes an equal run of the pieces or, if they do not divide evenly, a part of each.
void CopyPlainly(std::span<const PlainPiece> pieces, const CopyRoutine& routine) {
  static const size_t threads = CopyThreadsFor(UsableNumaNodes().front().cpus.size());
  const auto copy_share = [&](size_t thread) {
    const HostCopier copier(routine);
    if (pieces.size() % threads == 0) {
      const size_t count = pieces.size() / threads;
      for (const PlainPiece& piece : pieces.subspan(thread * count, count))
        copier.Copy(piece.to, piece.from, piece.size);
      return;
    }
    for (const PlainPiece& piece : pieces) {
      const size_t begin = piece.size.count() * thread / threads;
      const size_t end = piece.size.count() * (thread + 1) / threads;
      copier.Copy(piece.to + begin, piece.from + begin, Bytes(end - begin));
    }
  };
  std::vector<std::jthread> helpers;
  for (size_t thread = 1; thread < threads; ++thread) helpers.emplace_back(copy_share, thread);
  copy_share(0);
}

const CopyRoutine& FastestRoutineFor(std::span<const PlainPiece> pieces) {
  constexpr int kTries = 5;
  const std::vector<CopyRoutine>& routines = CopyRoutines();
  std::vector<Duration> best(routines.size(), Duration::max());
  for (int round = 0; round < kTries; ++round) {
    for (size_t i = 0; i < routines.size(); ++i) {
      const Time start = Clock::now();
      CopyPlainly(pieces, routines[i]);
      best[i] = std::min(best[i], Clock::now() - start);
    }
  }
  return routines[std::ranges::min_element(best) - best.begin()];
}

}  // namespace kvtier::bench
