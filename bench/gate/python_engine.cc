// A real model, in a Python process that runs one of client/python/bench/gate_worker_*.py. The two
// exchange lines of JSON over a socket, which is the process's standard input.
#include <sys/socket.h>

#include <array>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "bench/gate/engine.h"
#include "bench/harness/process.h"
#include "bench/harness/statistics.h"
#include "gpu/utilization.h"

namespace kvtier::bench::gate {
namespace {

using nlohmann::json;

constexpr const char* kSharedSource =
#include "gate_worker.inc"
    ;
constexpr const char* kLlamaCppSource =
#include "gate_worker_llama_cpp.inc"
    ;
constexpr const char* kTransformersSource =
#include "gate_worker_transformers.inc"
    ;

// Also how often a GPU's utilisation is sampled.
constexpr std::chrono::milliseconds kPollTime{100};

class PythonEngine : public Engine {
 public:
  PythonEngine(Process process, UniqueFd link, const gpu::Device* gpu)
      : process_(std::move(process)), link_(std::move(link)), gpu_(gpu) {}

  absl::Status Load(const Cell& cell, const Workload& workload, uint64_t threads) {
    json setup;
    setup["device"] = Name(cell.backend);
    setup["model"] = cell.model;
    setup["config"] = cell.config.empty() ? json() : json::parse(cell.config, nullptr, false);
    if (setup["config"].is_discarded()) return Invalid("its config has a value that JSON lacks");
    setup["dtype"] = cell.dtype;
    setup["kv_type"] = cell.kv_type;
    setup["threads"] = threads;
    setup["segment_tokens"] = cell.segment.count();
    setup["output_tokens"] = cell.output.count();
    setup["concurrency"] = cell.concurrency;
    setup["prompts"] = json::parse(ToJson(workload));
    KVTIER_ASSIGN_OR_RETURN(const std::string line, Ask(setup));
    const json reply = json::parse(line, nullptr, false);
    if (!reply.is_object()) return Error(Code::kInternal, "the worker answered {}", line);
    const Bytes per_token(reply.value("bytes_per_token", uint64_t{0}));
    facts_ = {.description = reply.value("description", ""),
              .model_sha256 = reply.value("sha256", ""),
              .distinct_kv = per_token * DistinctTokens(workload, cell.segment).count(),
              .first_request_kv = per_token * LengthOf(workload.front()).count()};
    return absl::OkStatus();
  }

  absl::Status Attach(const std::string& runtime_dir) override {
    return Ask({{"attach", runtime_dir}}).status();
  }

  absl::StatusOr<Batch> Serve(uint64_t first, uint64_t end) override {
    KVTIER_ASSIGN_OR_RETURN(const std::string line, Ask({{"first", first}, {"end", end}}));
    KVTIER_ASSIGN_OR_RETURN(Batch batch, ParseBatch(line));
    if (!utilization_.empty())
      batch.device_busy_us = std::llround(Mean(utilization_) * static_cast<double>(batch.wall_us));
    return batch;
  }

  const EngineFacts& facts() const override { return facts_; }

 private:
  absl::StatusOr<std::string> Ask(const json& message) {
    KVTIER_RETURN_IF_ERROR(CheckInterrupt());
    const std::string line = message.dump(-1, ' ', false, json::error_handler_t::replace) + "\n";
    for (std::string_view rest = line; !rest.empty();) {
      const ssize_t sent = send(link_.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
      if (sent < 0) return Ended();
      rest.remove_prefix(sent);
    }
    utilization_.clear();
    std::string reply;
    std::array<char, 65536> buffer;
    while (!reply.ends_with('\n')) {
      KVTIER_RETURN_IF_ERROR(CheckInterrupt());
      if (WaitReadable(link_.get(), Clock::now() + kPollTime)) {
        const ssize_t count = recv(link_.get(), buffer.data(), buffer.size(), 0);
        if (count <= 0) return Ended();
        reply.append(buffer.data(), count);
      } else if (const auto share = gpu_ == nullptr ? std::nullopt : gpu::UtilizationOf(*gpu_)) {
        utilization_.push_back(*share);
      }
    }
    return reply;
  }

  // The last line that Python prints is the one that says why.
  absl::Status Ended() {
    const int code = process_.Wait();
    return Error(Code::kUnavailable, "the Python worker ended with code {}: {}", code,
                 process_.LastErrorLine());
  }

  Process process_;
  UniqueFd link_;
  const gpu::Device* gpu_;
  std::vector<double> utilization_;  // During the latest question.
  EngineFacts facts_;
};

absl::Status WriteWorker(Backend backend, const TempDir& dir) {
  std::ofstream shared(dir / "gate_worker.py");
  std::ofstream worker(dir / "worker.py");
  shared << kSharedSource << std::flush;
  worker << (backend == Backend::kLlamaCpp ? kLlamaCppSource : kTransformersSource) << std::flush;
  return shared && worker ? absl::OkStatus() : SystemError(errno, "cannot write the worker");
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> StartPythonEngine(const Cell& cell,
                                                          const Workload& workload,
                                                          const CpuSplit& cpus,
                                                          const std::string& python,
                                                          const TempDir& scratch) {
  const gpu::Device* gpu = nullptr;
  if (cell.backend == Backend::kCuda) {
    const absl::StatusOr<std::vector<const gpu::Device*>> all = gpu::Device::All();
    if (!all.ok()) return Within("there is no GPU", all.status());
    gpu = all->front();
  }
  KVTIER_ASSIGN_OR_RETURN(const TempDir dir, TempDir::Create(scratch.path()));
  KVTIER_RETURN_IF_ERROR(WriteWorker(cell.backend, dir));
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    return SystemError(errno, "cannot create a socket");
  UniqueFd ours(ends[0]);
  absl::StatusOr<Process> process = [&, theirs = UniqueFd(ends[1])] {
    const CpuScope scope(cpus.engine);
    return Process::Start({"/usr/bin/env", python, dir / "worker.py"}, theirs.get());
  }();
  KVTIER_RETURN_IF_ERROR(process.status());
  auto engine = std::make_unique<PythonEngine>(*std::move(process), std::move(ours), gpu);
  KVTIER_RETURN_IF_ERROR(engine->Load(cell, workload, cpus.engine_cpus));
  return engine;
}

}  // namespace kvtier::bench::gate
