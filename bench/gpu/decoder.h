#pragma once

#include "bench/speed/pairs.h"
#include "gpu/handles.h"

namespace kvtier::bench {

// Stands in for decoding, which is bound by memory: for each layer, a kernel that fills the GPU and
// streams a share of the "weights"; then a wait for the step's result. Like a model, it reads
// nothing across the bus.
class Decoder {
 public:
  // A step streams `weights`, or less where that would take over 5 ms.
  static absl::StatusOr<Decoder> Create(const gpu::Device& device, Bytes weights);

  absl::StatusOr<Sample> P99OfSteps(size_t steps) const;

 private:
  explicit Decoder(const gpu::Device& device) : device_(device) {}
  absl::StatusOr<Duration> Step() const;

  const gpu::Device& device_;
  gpu::Owner module_;
  gpu::cuda::Function function_ = nullptr;
  gpu::Memory memory_;
  gpu::Memory pieces_;
  unsigned piece_count_ = 0;
  gpu::Stream stream_;
};

}  // namespace kvtier::bench
