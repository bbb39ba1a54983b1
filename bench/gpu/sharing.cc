#include "base/errors.h"
#include "bench/gpu/checks.h"

namespace kvtier::bench {
namespace {

absl::StatusOr<std::string> PathOf(const Rig& rig, const Engine& engine) {
  KVTIER_ASSIGN_OR_RETURN(const v1::GpuPath path, rig.ConfirmPath(engine, rig.setup().piece));
  return path.reason().empty() ? path.path() : path.path() + ": " + path.reason();
}

}  // namespace

absl::Status Promote(Engine& engine, const Prompt& prompt) {
  KVTIER_RETURN_IF_ERROR(engine.Restore(prompt, Tier::kRam));
  return Eventually([&] { return engine.Load(prompt, Tier::kGpu); });
}

absl::StatusOr<std::string> CheckRoundTrip(Rig& rig, const GpuOptions& options) {
  KVTIER_RETURN_IF_ERROR(rig.StartDaemon(options.checked() * 3));
  KVTIER_ASSIGN_OR_RETURN(const auto engine, rig.NewEngine(options.checked()));
  // The second prompt finds the first one's bytes in any staging area.
  constexpr std::array<Prompt, 2> kPrompts = {{{1, "first"}, {2, "second"}}};
  for (const Prompt& prompt : kPrompts) KVTIER_RETURN_IF_ERROR(engine->Store(prompt));
  for (const Prompt& prompt : kPrompts) {
    KVTIER_RETURN_IF_ERROR(engine->CheckStored(prompt).status());
    KVTIER_RETURN_IF_ERROR(engine->Restore(prompt, Tier::kRam));
  }
  return PathOf(rig, *engine);
}

absl::StatusOr<std::string> CheckLayers(Rig& rig, const GpuOptions& options) {
  KVTIER_RETURN_IF_ERROR(rig.StartDaemon(options.checked() * 3));
  KVTIER_ASSIGN_OR_RETURN(const auto engine, rig.NewEngine(options.checked()));
  PagedCache& cache = engine->cache();
  const Prompt prompt;
  KVTIER_RETURN_IF_ERROR(engine->Store(prompt));
  for (const bool on_stream : {true, false}) {
    KVTIER_RETURN_IF_ERROR(cache.Fill("stale"));
    const Lease lease = engine->Acquire(prompt);
    const PendingLoad load = engine->StartLoad(lease, cache, kAmpleTime, /*by_layer=*/true);
    uint32_t layer = 0;
    while (layer < cache.layers() &&
           (on_stream ? load.AwaitLayer(layer, cache.stream()) : load.AwaitLayer(layer)))
      KVTIER_RETURN_IF_ERROR(cache.QueueReadOfLayer(layer++));
    KVTIER_RETURN_IF_ERROR(CheckComplete(load.Wait(), cache.length()));
    if (layer < cache.layers())
      return Error(Code::kInternal, "layer {} of a complete load was reported missing", layer);
    KVTIER_RETURN_IF_ERROR(Within(on_stream ? "awaited on a stream" : "awaited on the host",
                                  cache.CheckWhatWasRead(prompt.content, cache.length())));
  }
  return PathOf(rig, *engine);
}

absl::StatusOr<std::string> CheckGpuTier(Rig& rig, const GpuOptions& options) {
  KVTIER_RETURN_IF_ERROR(
      rig.StartDaemon(options.checked() * 2, {"--gpu", SizeFlag(options.checked() * 2)}));
  KVTIER_ASSIGN_OR_RETURN(const std::vector<const gpu::Device*> devices, gpu::Device::All());
  const Prompt prompt;
  std::string path;
  const auto check = [&](const gpu::Device& device) -> absl::Status {
    KVTIER_ASSIGN_OR_RETURN(const auto engine,
                            Engine::Create(rig.runtime_dir(), device, rig.setup().allocation,
                                           options.checked(), rig.setup().piece));
    if (&device == devices.front()) KVTIER_RETURN_IF_ERROR(engine->Store(prompt));
    // This starts with a hit in RAM, although the pools of the GPUs before have the prompt.
    KVTIER_RETURN_IF_ERROR(Promote(*engine, prompt));
    KVTIER_RETURN_IF_ERROR(engine->Restore(prompt, Tier::kGpu));
    KVTIER_ASSIGN_OR_RETURN(path, PathOf(rig, *engine));
    return absl::OkStatus();
  };
  for (const gpu::Device* device : devices)
    KVTIER_RETURN_IF_ERROR(Within(fmt::format("GPU {}", device->ordinal()), check(*device)));
  return fmt::format("{}; GPUs with a pool: {}", path, devices.size());
}

absl::StatusOr<std::string> CheckSsdAfterKill(Rig& rig, const GpuOptions& options) {
  const Bytes ram = options.checked() * 2;
  const std::vector<std::string> flags = {"--ssd-dir",       rig.ssd_dir(), "--ssd",
                                          SizeFlag(ram * 2), "--min-free",  "0"};
  KVTIER_RETURN_IF_ERROR(rig.StartDaemon(ram, flags));
  KVTIER_ASSIGN_OR_RETURN(const auto engine, rig.NewEngine(options.checked()));
  const Prompt prompt;
  KVTIER_RETURN_IF_ERROR(engine->Store(prompt));
  KVTIER_RETURN_IF_ERROR(rig.daemon().admin.Flush().status());
  KVTIER_RETURN_IF_ERROR(rig.StartDaemon(ram, flags));
  KVTIER_RETURN_IF_ERROR(Eventually([&] { return engine->Acquire({.number = 2}).status(); }));
  KVTIER_RETURN_IF_ERROR(engine->Restore(prompt, Tier::kSsd));
  return PathOf(rig, *engine);
}

}  // namespace kvtier::bench
