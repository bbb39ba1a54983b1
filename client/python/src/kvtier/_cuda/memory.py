"""Where a worker's device memory lies, and exporting it to the daemon."""

import os
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_size_t, c_ubyte, c_uint64

import numpy as np
import numpy.typing as npt

from kvtier._cuda.driver import as_obstacle, call, devices
from kvtier._cuda.vmm import HANDLE_TYPE_FD
from kvtier.errors import CacheError, Code
from kvtier.v1 import cache_pb2 as pb

# From CUpointer_attribute.
_DEVICE_ORDINAL = 9
_IS_LEGACY_IPC_CAPABLE = 10
_MAPPING_SIZE = 18
_MAPPING_BASE = 19
_MEMORY_BLOCK_ID = 20


def _attribute(attribute: int, address: int) -> int:
    value = c_uint64()  # Narrower attributes fill its low bytes.
    call("cuPointerGetAttribute", byref(value), attribute, c_uint64(address))
    return value.value


def _attribute_or_zero(attribute: int, address: int) -> int:
    try:
        return _attribute(attribute, address)
    except CacheError:
        return 0


def _mappings(start: int, end: int) -> list[tuple[int, int]]:
    """The addresses and sizes of what is mapped from `start` on, up to `end` or the first hole."""
    found = []
    while start < end:
        base, size = (_attribute_or_zero(each, start) for each in (_MAPPING_BASE, _MAPPING_SIZE))
        if not base <= start < base + size:
            break
        found.append((base, size))
        start = base + size
    return found


class DeviceBuffer:
    """A part of a cudaMalloc allocation, or of a range in which cuMemCreate allocations are mapped.

    `owner` is kept, so that it stays allocated.
    """

    def __init__(self, owner: object, address: int, size: int) -> None:
        self._owner = owner
        self.address = address
        self.size = size
        # Asked without a context, so that none is created on a GPU that the worker does not use.
        self.device = devices()[_attribute(_DEVICE_ORDINAL, address)]
        with self.device.current():
            is_classic = _attribute(_IS_LEGACY_IPC_CAPABLE, address)
            self.chunks = [] if is_classic else _mappings(address, address + size)
            self._base = self.chunks[0][0] if self.chunks else self._find_allocation()
            self._first_block = _attribute_or_zero(_MEMORY_BLOCK_ID, address)
        self.is_whole = not self.chunks or sum(self.chunks[-1]) >= address + size
        """Whether all of it is mapped. An engine may reserve addresses for a cache that grows."""

    def describe(self, give: Callable[[int], int]) -> pb.Buffer:
        """`give` hands a descriptor to the daemon and returns its id there.

        Raises FAILED_PRECONDITION if the memory cannot be shared.
        """
        if not self.is_whole:
            raise CacheError(Code.FAILED_PRECONDITION, "only a part of the memory is mapped")
        uuid, offset = self.device.uuid, self.address - self._base
        if not self.chunks:
            handle = (c_ubyte * 64)()
            with as_obstacle("the memory cannot be exported"):
                self.device.call("cuIpcGetMemHandle", handle, c_uint64(self._base))
            ipc = pb.CudaIpc(
                device=uuid, handle=bytes(handle), offset_bytes=offset, size_bytes=self.size
            )
            return pb.Buffer(cuda_ipc=ipc)
        vmm = pb.CudaVmm(device=uuid, offset_bytes=offset, size_bytes=self.size)
        for base, size in self.chunks:
            fd = self._export_chunk(base)
            try:
                vmm.chunks.add(descriptor_id=give(fd), size_bytes=size)
            finally:
                os.close(fd)  # It keeps the memory allocated.
        return pb.Buffer(cuda_vmm=vmm)

    def is_still_mapped(self) -> bool:
        """False if the range's start has been unmapped or mapped anew, as by an engine's sleep."""
        return (
            not self.chunks
            or _attribute_or_zero(_MEMORY_BLOCK_ID, self.address) == self._first_block
        )

    def _find_allocation(self) -> int:
        base, size = c_uint64(), c_size_t()
        call("cuMemGetAddressRange_v2", byref(base), byref(size), c_uint64(self.address))
        offset = self.address - base.value
        if offset + self.size > size.value:
            raise CacheError(
                Code.OUT_OF_RANGE,
                f"{self.size} bytes at offset {offset} lie outside their allocation of "
                f"{size.value} bytes",
            )
        return base.value

    def _export_chunk(self, base: int) -> int:
        physical, fd = c_uint64(), c_int()
        with as_obstacle("the memory cannot be exported"), self.device.current():
            call("cuMemRetainAllocationHandle", byref(physical), c_uint64(base))
            try:
                export = (byref(fd), physical, HANDLE_TYPE_FD, c_uint64(0))
                call("cuMemExportToShareableHandle", *export)
            finally:
                call("cuMemRelease", physical)
        os.set_inheritable(fd.value, False)
        return fd.value


class SparseMemory:
    """Buffers with holes. It learns what is mapped as it is asked, so a cache may grow."""

    def __init__(self, buffers: Sequence[DeviceBuffer]) -> None:
        self._end = max(buffer.address + buffer.size for buffer in buffers)
        whole = [buffer for buffer in buffers if buffer.is_whole]
        self._mapped = {0: 0} | {each.address: each.address + each.size for each in whole}

    def check(self, addresses: npt.NDArray[np.int64], sizes: npt.NDArray[np.int64]) -> None:
        """Raises OUT_OF_RANGE unless all of every piece is mapped. It needs a current context."""
        while True:
            starts, ends = np.array(sorted(self._mapped.copy().items()), np.int64).T
            reach = np.maximum.accumulate(ends)[np.searchsorted(starts, addresses, "right") - 1]
            unknown = np.flatnonzero(addresses + sizes > reach)
            if not len(unknown):
                return
            address, size = int(addresses[unknown[0]]), int(sizes[unknown[0]])
            found = _mappings(address, self._end)
            if not found or sum(found[-1]) < address + size:
                message = "a placement lies in a part of the region's memory that is not mapped"
                raise CacheError(Code.OUT_OF_RANGE, message)
            self._mapped[found[0][0]] = sum(found[-1])
