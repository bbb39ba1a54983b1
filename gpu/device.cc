#include "gpu/device.h"

#include <deque>

#include "absl/strings/escaping.h"
#include "base/errors.h"
#include "base/text.h"

namespace kvtier::gpu {
namespace {

std::string UuidText(const cuda::Uuid& uuid) {
  std::string text = absl::BytesToHexString({uuid.data(), uuid.size()});
  for (const size_t at : {20, 16, 12, 8}) text.insert(at, "-");
  return "GPU-" + text;
}

}  // namespace

absl::StatusOr<std::vector<const Device*>> Device::Enumerate() {
  KVTIER_RETURN_IF_ERROR(cuda::Load());
  int count = 0;
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(DeviceGetCount, &count));
  if (count == 0) return absl::FailedPreconditionError("the NVIDIA driver finds no usable GPU");
  static auto* const storage =
      new std::deque<Device>();  // Never destroyed: other statics use them.
  std::vector<const Device*> devices;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    Device& device = storage->emplace_back();
    cuda::Uuid uuid{};
    std::array<char, 256> name{};
    KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(DeviceGet, &device.handle_, ordinal));
    KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(DeviceGetUuid, &uuid, device.handle_));
    KVTIER_RETURN_IF_ERROR(
        KVTIER_CUDA(DeviceGetName, name.data(), name.size() - 1, device.handle_));
    device.ordinal_ = ordinal;
    device.uuid_ = UuidText(uuid);
    device.name_ = name.data();
    devices.push_back(&device);
  }
  return devices;
}

absl::StatusOr<std::vector<const Device*>> Device::All() {
  static const auto devices = Enumerate();
  return devices;
}

absl::StatusOr<const Device*> Device::Find(std::string_view uuid) {
  KVTIER_ASSIGN_OR_RETURN(const std::vector<const Device*> devices, All());
  std::string known;
  for (const Device* device : devices) {
    if (device->uuid() == uuid) return device;
    known += (known.empty() ? "" : ", ") + device->uuid();
  }
  return Error(Code::kFailedPrecondition, "GPU {} is not among {}; check CUDA_VISIBLE_DEVICES",
               Quoted(uuid.substr(0, 64)), known);
}

absl::Status Device::CheckIsShared() const {
  int mode = 0;
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(DeviceGetAttribute, &mode, cuda::kDeviceComputeMode, handle_));
  if (mode == cuda::kComputeModeShared) return absl::OkStatus();
  return Error(Code::kFailedPrecondition,
               "{} is in exclusive-process or prohibited compute mode, where a context of the "
               "daemon's would lock the engine out",
               uuid_);
}

std::optional<int> Device::NumaNodeId() const {
  int id = -1;
  KVTIER_CUDA(DeviceGetAttribute, &id, cuda::kDeviceHostNumaId, handle_).IgnoreError();
  return id < 0 ? std::nullopt : std::optional(id);
}

absl::StatusOr<cuda::Context> Device::PrimaryContext() const {
  const std::lock_guard lock(mutex_);
  if (context_ == nullptr) {
    cuda::Context retained = nullptr;
    KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(DevicePrimaryCtxRetain, &retained, handle_));
    context_ = retained;
  }
  return context_;
}

Device::Scope::Scope(const Device& device) {
  const absl::StatusOr<cuda::Context> context = device.PrimaryContext();
  status_ = context.ok() ? KVTIER_CUDA(CtxPushCurrent, *context) : context.status();
  if (status_.ok()) cuda::api().ThreadExchangeStreamCaptureMode(&capture_mode_);
}

Device::Scope::~Scope() {
  cuda::Context popped = nullptr;
  if (!status_.ok()) return;
  cuda::api().ThreadExchangeStreamCaptureMode(&capture_mode_);
  cuda::api().CtxPopCurrent(&popped);
}

}  // namespace kvtier::gpu
