"""Exporting a worker's device memory, and importing the daemon's GPU tier."""

import os
import weakref
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint64

from kvtier import _background
from kvtier._cuda.driver import Device, IpcHandle, call, devices, find_device
from kvtier.errors import CacheError, Code
from kvtier.v1 import cache_pb2 as pb

# From CUpointer_attribute and CUmemAllocationHandleType.
_DEVICE_ORDINAL = 9
_IS_LEGACY_IPC_CAPABLE = 10
_MAPPING_SIZE = 18
_MAPPING_BASE = 19
_MEMORY_BLOCK_ID = 20
_HANDLE_TYPE_FD = 1


def _attribute(attribute: int, address: int) -> int:
    value = c_uint64()  # Narrower attributes fill its low bytes.
    call("cuPointerGetAttribute", byref(value), attribute, c_uint64(address))
    return value.value


class DeviceBuffer:
    """A part of a cudaMalloc allocation, or of a range mapped from cuMemCreate allocations.

    Raises CacheError if it cannot be shared. `owner` is kept, so that it stays allocated.
    """

    def __init__(self, owner: object, address: int, size: int) -> None:
        self._owner = owner
        self._address = address
        self._size = size
        self._chunks: list[tuple[int, int]] = []
        # Asked without a context, so that none is created on a GPU that the worker does not use.
        self.device = devices()[_attribute(_DEVICE_ORDINAL, address)]
        with self.device.current():
            if _attribute(_IS_LEGACY_IPC_CAPABLE, address):
                self._export_allocation()
            else:
                self._find_chunks()

    def describe(self, give: Callable[[int], int]) -> pb.Buffer:
        """`give` hands a descriptor to the daemon and returns its id there."""
        if not self._chunks:
            return pb.Buffer(cuda_ipc=self._ipc)
        vmm = pb.CudaVmm(
            device=self.device.uuid,
            offset_bytes=self._address - self._chunks[0][0],
            size_bytes=self._size,
        )
        for base, size in self._chunks:
            fd = self._export_chunk(base)
            try:
                vmm.chunks.add(descriptor_id=give(fd), size_bytes=size)
            finally:
                os.close(fd)  # It keeps the memory allocated.
        return pb.Buffer(cuda_vmm=vmm)

    def is_still_mapped(self) -> bool:
        """False if the range's start has been unmapped or mapped anew, as by an engine's sleep."""
        return not self._chunks or self._block_id() == self._first_block

    def _export_allocation(self) -> None:
        base, size, handle = c_uint64(), c_size_t(), IpcHandle()
        call("cuMemGetAddressRange_v2", byref(base), byref(size), c_uint64(self._address))
        offset = self._address - base.value
        if offset + self._size > size.value:
            raise CacheError(
                Code.OUT_OF_RANGE,
                f"{self._size} bytes at offset {offset} lie outside their allocation of "
                f"{size.value} bytes",
            )
        call("cuIpcGetMemHandle", byref(handle), base)
        self._ipc = pb.CudaIpc(
            device=self.device.uuid,
            handle=bytes(handle),
            offset_bytes=offset,
            size_bytes=self._size,
        )

    def _find_chunks(self) -> None:
        at = self._address
        while at < self._address + self._size:
            base, size = _attribute(_MAPPING_BASE, at), _attribute(_MAPPING_SIZE, at)
            if base + size <= at:
                message = f"only the first {at - self._address} of {self._size} bytes are mapped"
                raise CacheError(Code.OUT_OF_RANGE, message)
            self._chunks.append((base, size))
            at = base + size
        self._first_block = self._block_id()
        os.close(self._export_chunk(self._chunks[0][0]))

    def _block_id(self) -> int:
        try:
            return _attribute(_MEMORY_BLOCK_ID, self._address)
        except CacheError:
            return 0

    def _export_chunk(self, base: int) -> int:
        physical, fd = c_uint64(), c_int()
        try:
            with self.device.current():
                call("cuMemRetainAllocationHandle", byref(physical), c_uint64(base))
                try:
                    export = (byref(fd), physical, _HANDLE_TYPE_FD, c_uint64(0))
                    call("cuMemExportToShareableHandle", *export)
                finally:
                    call("cuMemRelease", physical)
        except CacheError as error:
            raise CacheError(
                Code.INVALID_ARGUMENT,
                f"this memory cannot be shared ({error}); allocate it with cudaMalloc, or with "
                "cuMemCreate and CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, or use restore",
            ) from None
        os.set_inheritable(fd.value, False)
        return fd.value


class DeviceBytes:
    """Bytes in the daemon's GPU tier, for `torch.as_tensor` or `cupy.asarray`. Do not write."""

    def __init__(self, pool: "GpuPool", offset: int, size: int) -> None:
        self._pool = pool
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (pool.address + offset, False),  # torch refuses read-only memory.
            "shape": (size,),
            "typestr": "|u1",
        }


class GpuPool:
    """The daemon's GPU tier, mapped for as long as this or a slice of it lives."""

    def __init__(self, pool: pb.CudaIpc) -> None:
        device, address = find_device(pool.device), c_uint64()
        handle, lazy_peer_access = IpcHandle.from_buffer_copy(pool.handle), 1
        with device.current():
            call("cuIpcOpenMemHandle_v2", byref(address), handle, lazy_peer_access)
        self.address = address.value
        weakref.finalize(self, _background.defer, lambda: _close(device, address)).atexit = False

    def __getitem__(self, part: slice) -> DeviceBytes:
        return DeviceBytes(self, part.start, part.stop - part.start)


def _close(device: Device, address: c_uint64) -> None:
    with device.current():
        call("cuIpcCloseMemHandle", address)
