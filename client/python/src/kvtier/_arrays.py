"""Where an array's bytes lie, whichever library made it. torch is never imported here."""

import math
import sys
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = Any
"""A NumPy array, a torch tensor, a buffer, or anything with `__cuda_array_interface__`."""

Bytes: TypeAlias = npt.NDArray[np.uint8]


@dataclass(frozen=True)
class Strided:
    owner: Array
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    item_size: int
    on_device: bool = False
    writable: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.item_size

    @property
    def end(self) -> int:
        """The address after the last byte, if no stride is negative."""
        steps = zip(self.shape, self.strides, strict=True)
        return self.address + self.item_size + sum((count - 1) * step for count, step in steps)

    @property
    def contiguous(self) -> bool:
        dense = _dense_strides(self.shape, self.item_size)
        steps = zip(self.shape, self.strides, dense, strict=True)
        return all(count == 1 or step == wanted for count, step, wanted in steps)


def is_tensor(array: Array) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def locate(array: Array) -> Strided:
    if is_tensor(array):
        if array.device.type not in ("cpu", "cuda"):
            raise ValueError(f"the tensor is on {array.device}; it must be on cpu or cuda")
        size = array.element_size()
        strides = tuple(step * size for step in array.stride())
        return Strided(array, array.data_ptr(), tuple(array.shape), strides, size, array.is_cuda)
    if interface := getattr(array, "__cuda_array_interface__", None):
        shape, size = tuple(interface["shape"]), np.dtype(interface["typestr"]).itemsize
        strides = tuple(interface.get("strides") or _dense_strides(shape, size))
        address, read_only = interface["data"]
        return Strided(array, address, shape, strides, size, True, not read_only)
    host = host_array(array)
    address, read_only = host.__array_interface__["data"]
    return Strided(host, address, host.shape, host.strides, host.itemsize, False, not read_only)


def host_array(array: Array) -> npt.NDArray[Any]:
    """A NumPy array over the memory of another, or of a buffer."""
    host = np.asarray(array if isinstance(array, np.ndarray) else memoryview(array))
    if host.dtype.hasobject:
        raise TypeError("the array holds Python objects; pass one of numbers")
    return host


class _HostMemory:
    def __init__(self, owner: object, address: int, size: int, writable: bool) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, not writable),
            "shape": (size,),
            "typestr": "|u1",
        }


def host_bytes(owner: object, address: int, size: int, *, writable: bool = True) -> Bytes:
    """Host memory as a flat array that keeps `owner` alive."""
    return np.asarray(_HostMemory(owner, address, size, writable))


def _dense_strides(shape: tuple[int, ...], item_size: int) -> tuple[int, ...]:
    return tuple(item_size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
