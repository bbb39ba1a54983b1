#include "bench/gpu/rig.h"

#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "base/errors.h"
#include "gpu/copy_engines.h"
#include "gpu/vmm.h"

namespace kvtier::bench {
namespace {

constexpr uid_t kNobody = 65534;

absl::Status TryHandle(const gpu::Device& device) {
  KVTIER_ASSIGN_OR_RETURN(const gpu::Memory memory, gpu::Memory::Allocate(device, MiB(2)));
  return gpu::IpcHandleOf(device, memory.address).status();
}

}  // namespace

absl::Status Eventually(absl::FunctionRef<absl::Status()> attempt) {
  const Time deadline = Clock::now() + std::chrono::seconds(20);
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
    if (absl::Status status = attempt(); status.ok() || Clock::now() > deadline) return status;
  }
}

Rig::Rig(std::string dir, Setup setup, const gpu::Device& device)
    : dir_(std::move(dir)),
      setup_(std::move(setup)),
      device_(device),
      sharing_(device.CheckIsShared()),
      handles_(TryHandle(device)),
      fds_(gpu::AllocateChunks(device, 1).status()) {}

absl::StatusOr<std::unique_ptr<Rig>> Rig::Create(const std::string& dir, const Setup& setup) {
  KVTIER_ASSIGN_OR_RETURN(const std::vector<const gpu::Device*> devices, gpu::Device::All());
  // So that a GPU that is broken or full is not taken for one that cannot share.
  KVTIER_RETURN_IF_ERROR(gpu::Memory::Allocate(*devices.front(), MiB(4)).status());
  return std::unique_ptr<Rig>(new Rig(dir, setup, *devices.front()));
}

std::string_view Rig::ExpectedPath(Bytes piece) const {
  if (!sharing_.ok() || !setup_.daemon_sees_gpus || setup_.copy == "host") return "host";
  const bool can_map = setup_.allocation == Allocation::kClassic
                           ? handles_.ok() && !setup_.apart
                           : setup_.allocation == Allocation::kShareable && fds_.ok();
  const bool stages =
      setup_.copy == "staged" || (setup_.copy == "auto" && piece < gpu::kSmallestPieceForDma);
  return can_map && !stages ? "direct" : fds_.ok() ? "staged" : "host";
}

absl::Status Rig::CheckPossible(std::string_view path) const {
  if (!path.empty() && ExpectedPath(setup_.piece) != path) {
    if (is_exclusive()) return absl::UnavailableError("the GPU is in exclusive-process mode");
    return path == "direct" && setup_.allocation == Allocation::kClassic
               ? Within("the driver gives no IPC handles", handles_)
               : Within("the driver shares no memory by file descriptor", fds_);
  }
  if (!setup_.apart) return absl::OkStatus();
  if (geteuid() != 0) return absl::PermissionDeniedError("it needs root");
  std::vector<std::string> command = Launcher();
  command.insert(command.end(),
                 {"sh", "-c", R"(cd "$1" && exec "$0" --version)", ProgramPath("kvtierd"), dir_});
  KVTIER_ASSIGN_OR_RETURN(Process trial, Process::Start(command));
  return trial.Wait() == 0 ? absl::OkStatus()
                           : Error(Code::kPermissionDenied,
                                   "cannot start kvtierd as user {} in new namespaces: {}", kNobody,
                                   trial.LastErrorLine());
}

std::vector<std::string> Rig::Launcher() const {
  std::vector<std::string> launcher = {"/usr/bin/env"};
  if (!setup_.daemon_sees_gpus) launcher.emplace_back("CUDA_VISIBLE_DEVICES=");
  if (!setup_.apart) return launcher;
  const std::string user = std::to_string(kNobody);
  launcher.insert(launcher.end(),
                  {"unshare", "--pid", "--ipc", "--mount", "--mount-proc", "--kill-child", "sh",
                   "-c", R"(mount -t tmpfs tmpfs /dev/shm && exec "$@")", "sh", "setpriv",
                   "--reuid", user, "--regid", user, "--clear-groups", "--pdeathsig", "keep"});
  return launcher;
}

absl::Status Rig::StartDaemon(Bytes ram, std::vector<std::string> flags) {
  KillDaemon();
  if (setup_.apart) {
    const std::string home = dir_ + "/daemon";
    mkdir(home.c_str(), 0700);
    if (chown(home.c_str(), kNobody, kNobody) != 0 || prctl(PR_SET_CHILD_SUBREAPER, 1) != 0)
      return SystemError(errno, "cannot prepare {} for user {}", home, kNobody);
  }
  flags.insert(flags.end(), {"--ram", SizeFlag(ram), "--gpu-copy", setup_.copy, "--policy", "lru",
                             "--log-level", "warning"});
  KVTIER_ASSIGN_OR_RETURN(
      daemon_, DaemonProcess::Start(runtime_dir(), flags, ProgramPath("kvtierd"), Launcher()));
  return absl::OkStatus();
}

void Rig::KillDaemon() {
  if (!daemon_) return;
  daemon_.reset();
  // That was unshare. Its end kills the daemon, which is now this process's child.
  if (setup_.apart) wait(nullptr);
}

absl::StatusOr<std::unique_ptr<Engine>> Rig::NewEngine(Bytes size, size_t caches) const {
  return Engine::Create(runtime_dir(), device_, setup_.allocation, size, setup_.piece, caches);
}

absl::Status Rig::AwaitStatus(std::string_view otherwise,
                              absl::FunctionRef<bool(const v1::StatusReply&)> condition) const {
  return Eventually([&]() -> absl::Status {
    KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply status, daemon_->admin.Status());
    return condition(status) ? absl::OkStatus() : Error(Code::kInternal, "{}", otherwise);
  });
}

absl::StatusOr<v1::GpuPath> Rig::ConfirmPath(const Engine& engine, Bytes piece) const {
  KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply status, daemon_->admin.Status(kAmpleTime));
  for (const v1::DeviceStatus& device : status.devices()) {
    if (!device.error().empty())
      return Error(Code::kInternal, "the daemon has an error on a GPU: {}", device.error());
  }
  // CUDA's documentation does not say that another user cannot open a handle.
  const bool may_be_direct =
      setup_.apart && setup_.copy == "auto" && setup_.allocation == Allocation::kClassic;
  absl::StatusOr<v1::GpuPath> found = absl::InternalError("the daemon's status names no path");
  for (const v1::GpuPath& path : status.gpu_paths()) {
    if (path.worker() != engine.name() || path.device() != engine.cache().device().uuid()) continue;
    if (path.path() != ExpectedPath(piece) && !(may_be_direct && path.path() == "direct")) {
      return Error(Code::kInternal, "the path is {} instead of {}: {}", path.path(),
                   ExpectedPath(piece), path.reason());
    }
    found = path;
  }
  return found;
}

}  // namespace kvtier::bench
