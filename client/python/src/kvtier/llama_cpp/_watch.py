"""Follows the calls into libllama that make a context's KV differ from what its tokens say.

llama.cpp can neither be asked for a context's adapters nor tells of edits to its memory. So from
this module's import on, every such call through llama-cpp-python is seen here. The hooks sit on the
ctypes functions themselves, so it does not matter under which name a program has imported them.
"""

import ctypes
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp

from kvtier._digest import digest_fields
from kvtier.llama_cpp._files import LoadedFiles
from kvtier.llama_cpp._usage import Uncacheable

_FLOAT_BYTES = 4


class Load(NamedTuple):
    path: Path
    started_ns: int


@dataclass
class Watched:
    """What is known of one context."""

    tokens: list[int] = field(default_factory=list)
    """The start of sequence 0, as far as it is the plain KV of these tokens under `adapters`.
    The cache extends it, and the hooks cut it."""
    loras: list[tuple[str | Uncacheable, float]] | None = None
    """Each adapter's digest, or why it has none, and its scale. None until a call sets them."""
    control_vector: bytes = b""
    control_layers: tuple[int, int] | None = None
    is_watched_from_start: bool = False
    unknown_state: str | None = None
    """Why it is no longer known what the context computes."""

    def adapters(self) -> bytes:
        """A digest of what is applied to the model now. Raises Uncacheable if that is unknown."""
        if self.unknown_state:
            raise Uncacheable(self.unknown_state)
        fields: list[tuple[str, str | bytes]] = []
        for lora, scale in self.loras or ():
            if isinstance(lora, Uncacheable):
                raise Uncacheable(str(lora))
            fields += [("lora", lora), ("scale", scale.hex())]
        if self.control_layers:
            fields += [("control", self.control_vector), ("layers", str(self.control_layers))]
        return digest_fields(fields)

    def note_adapter_call(self) -> None:
        """Only the probe in the namespace stands for adapters that were set unseen."""
        if not self.is_watched_from_start:
            self.unknown_state = (
                "the adapters of a model that was loaded before kvtier.llama_cpp was imported have "
                "been changed; import it first"
            )


model_loads: dict[int, Load] = {}
"""By the model's address."""
_loras: dict[int, str | Uncacheable] = {}
_contexts: defaultdict[int, Watched] = defaultdict(Watched)  # By the address of their memory.
_memories: dict[int, int] = {}  # By the address of their context, which cannot be asked once freed.
_thread = threading.local()


def watched(ctx: Any) -> Watched:
    memory = _memories[_plain(ctx)] = llama_cpp.llama_get_memory(ctx)
    return _contexts[memory]


def lora_digest(load: Load) -> str | Uncacheable:
    try:
        return LoadedFiles([load.path], load.started_ns).digest
    except Uncacheable as reason:
        return Uncacheable(str(reason))


class _NotedPath:
    """A ctypes argument type for a path, which notes when the call began."""

    @staticmethod
    def from_param(path: Any) -> Any:
        converted = ctypes.c_char_p.from_param(path)
        name = os.fsdecode(ctypes.string_at(path))
        _thread.load = Load(Path(name).absolute(), time.time_ns())
        return converted


def _after(*names: str) -> Callable[[Callable[..., None]], None]:
    """Has these functions call `listener(name, result, *arguments)` before they return."""

    def install(listener: Callable[..., None]) -> None:
        def errcheck(result: Any, function: Any, arguments: tuple[Any, ...]) -> Any:
            listener(function.__name__, result, *arguments)
            return result

        for name in names:
            getattr(llama_cpp, name).errcheck = errcheck

    return install


def _plain(argument: Any) -> Any:
    """A caller may pass a number as it is or in a ctypes object."""
    return getattr(argument, "value", argument)


def _address(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


def install() -> None:
    for function, index in (
        (llama_cpp.llama_model_load_from_file, 0),
        (llama_cpp.llama_adapter_lora_init, 1),
    ):
        types = function.argtypes
        function.argtypes = [*types[:index], _NotedPath, *types[index + 1 :]]

    @_after("llama_model_load_from_file")
    def model_loaded(_: str, model: int, *__: Any) -> None:
        model_loads[model] = _thread.load

    @_after("llama_adapter_lora_init")
    def lora_loaded(_: str, lora: Any, *__: Any) -> None:
        _loras[_address(lora)] = lora_digest(_thread.load)

    @_after("llama_adapter_lora_init_from_file_ptr")
    def nameless_lora_loaded(_: str, lora: Any, *__: Any) -> None:
        _loras.pop(_address(lora), None)

    @_after("llama_init_from_model")
    def context_made(_: str, ctx: int | None, *__: Any) -> None:
        if ctx:  # It may have the address of one that was freed.
            _contexts[llama_cpp.llama_get_memory(ctx)] = Watched(is_watched_from_start=True)

    @_after("llama_free")
    def context_freed(_: str, __: None, ctx: Any) -> None:
        if memory := _memories.pop(_plain(ctx), None):
            _contexts.pop(memory, Watched()).tokens = []

    @_after("llama_set_adapters_lora")
    def loras_set(_: str, __: int, ctx: Any, loras: Any, count: Any, scales: Any) -> None:
        unknown = Uncacheable(
            "a LoRA adapter comes from an unknown file; load it with llama_adapter_lora_init, "
            "after importing kvtier.llama_cpp"
        )
        handles = ctypes.cast(loras, ctypes.POINTER(ctypes.c_void_p))
        factors = ctypes.cast(scales, ctypes.POINTER(ctypes.c_float))
        now = [(_loras.get(handles[n], unknown), factors[n]) for n in range(_plain(count))]
        context = watched(ctx)
        context.note_adapter_call()
        if now != (context.loras or []):
            context.tokens = []
        context.loras = now

    @_after("llama_set_adapter_cvec")
    def control_set(_: str, failed: int, ctx: Any, data: Any, *numbers: Any) -> None:
        if failed:
            return
        count, width, first, last = map(_plain, numbers)
        context = watched(ctx)
        context.note_adapter_call()
        before = context.control_vector, context.control_layers
        context.control_layers = None
        if address := _address(data):
            given = ctypes.string_at(address, count // width * width * _FLOAT_BYTES)
            # Layers that the data does not reach keep their earlier vectors.
            context.control_vector = given + context.control_vector[len(given) :]
            context.control_layers = first, last
        if (context.control_vector, context.control_layers) != before:
            context.tokens = []

    @_after("llama_set_causal_attn", "llama_set_warmup", "llama_opt_init")
    def mode_changed(name: str, _: Any, ctx: Any, *__: Any) -> None:
        watched(ctx).unknown_state = f"{name} has changed what this context computes"

    @_after("llama_memory_seq_rm")
    def removed(_: str, __: bool, memory: Any, sequence: Any, start: Any, ___: Any) -> None:
        if _plain(sequence) <= 0:
            del _contexts[_plain(memory)].tokens[max(_plain(start), 0) :]

    # A shift rotates, and so rounds, every key, even those that stay in place.
    @_after(*(f"llama_memory_{e}" for e in ("clear", "seq_cp", "seq_keep", "seq_add", "seq_div")))
    def edited(_: str, __: Any, memory: Any, *___: Any) -> None:
        _contexts[_plain(memory)].tokens = []

    @_after(
        "llama_state_set_data",
        "llama_state_load_file",
        "llama_state_seq_set_data",
        "llama_state_seq_set_data_ext",
        "llama_state_seq_load_file",
    )
    def state_loaded(_: str, __: Any, ctx: Any, *___: Any) -> None:
        watched(ctx).tokens = []
