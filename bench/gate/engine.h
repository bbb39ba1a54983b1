// An engine serves a cell's prompts. One engine serves all of the cell's runs, so that the arms
// share its model and its memory. It keeps no KV from one request to the next.
#pragma once

#include <memory>
#include <string>

#include "bench/gate/machine.h"
#include "bench/gate/samples.h"
#include "bench/harness/temp_dir.h"

namespace kvtier::bench::gate {

struct EngineFacts {
  std::string description;
  std::string model_sha256;
  Bytes distinct_kv;
  Bytes first_request_kv;
};

class Engine {
 public:
  virtual ~Engine() = default;

  // Replaces the engine's client by one for that daemon. With "", the engine runs without a cache.
  virtual absl::Status Attach(const std::string& runtime_dir) = 0;
  // Starts these requests in order, each as soon as fewer than the cell's concurrency run. Prompts
  // are computed a segment at a time, with or without a cache.
  virtual absl::StatusOr<Batch> Serve(uint64_t first, uint64_t end) = 0;
  virtual const EngineFacts& facts() const = 0;
};

// A modelled cell's needs, known before anything is allocated.
struct ModelledSizes {
  Bytes memory;
  Bytes distinct_kv;
  Bytes largest_segment;
};
ModelledSizes SizesOfModelled(const Cell& cell, const Workload& workload);

// If either function fails, its error is reported as the reason why the cell did not run.
absl::StatusOr<std::unique_ptr<Engine>> StartModelledEngine(const Cell& cell,
                                                            const Workload& workload,
                                                            const CpuSplit& cpus);
// For every backend that runs a real model. `python` is a path, or a name on the PATH.
absl::StatusOr<std::unique_ptr<Engine>> StartPythonEngine(const Cell& cell,
                                                          const Workload& workload,
                                                          const CpuSplit& cpus,
                                                          const std::string& python,
                                                          const TempDir& scratch);

}  // namespace kvtier::bench::gate
