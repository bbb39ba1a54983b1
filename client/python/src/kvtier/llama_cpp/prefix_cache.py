"""Turns kvtier on for a Llama, and follows that Llama's requests.

A context cannot be read while it decodes. So KV is exported in the caller's thread once a request
has ended, and the daemon copies it meanwhile. No token waits for either.

The hooks are on the class, because hooks on the object would form a cycle, and `del llm` would no
longer free the model. They leave alone any Llama that has not been attached.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import logging
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import llama_cpp
import numpy as np

from kvtier._engines.hooks import wrap
from kvtier._engines.settings import Settings
from kvtier.llama_cpp import _watch
from kvtier.llama_cpp._context import CachedContext, Eval
from kvtier.llama_cpp._usage import Uncacheable, Usage

# The hooks and the spare sequence rely on more than the engine's public interface.
_SUPPORTED_VERSIONS = ("0.3.38",)
# What follows the last whole segment is computed, and on a CPU that is most of a hit's time.
_SEGMENT_TOKENS = 64
_MOST_DECODE_EVENTS = 65536

_Steps = Generator[int, Sequence[int] | None, None]

_log = logging.getLogger("kvtier")


def attach(llm: Any, *, tokens_per_segment: int = _SEGMENT_TOKENS, **settings: Any) -> PrefixCache:
    """Has this `llama_cpp.Llama` restore and publish KV from now on. It empties its context.

    The settings are `runtime_dir`, `weights`, `tenant`, `lookup_timeout` and `transfer_timeout`.
    A model that cannot be cached gets a warning, and works as before.
    """
    if not isinstance(llm, llama_cpp.Llama):
        raise TypeError(f"attach got a {type(llm).__name__}; pass a llama_cpp.Llama")
    if not llm.ctx:
        raise ValueError("this Llama is closed; load the model again")
    return PrefixCache(llm, tokens_per_segment, check_settings(tokens_per_segment, **settings))


def check_settings(tokens_per_segment: int = _SEGMENT_TOKENS, **settings: Any) -> Settings:
    if type(tokens_per_segment) is not int or not 1 <= tokens_per_segment <= 2**20:
        raise ValueError(f"tokens_per_segment is {tokens_per_segment!r}; pass 1 to {2**20}")
    Settings.check_names(settings)
    return Settings(**settings)


@dataclass(eq=False)
class _Request:
    all_logits: bool
    usage: Usage = field(default_factory=Usage)
    prefilled: bool = False


class PrefixCache:
    """What `attach` returns. Like its Llama, it serves one thread at a time."""

    def __init__(self, llm: Any, tokens_per_segment: int, settings: Settings) -> None:
        self.usage = Usage()
        """Of the latest request."""
        self.unsupported: str | None = None
        """Why nothing is cached for this Llama, if that is so."""
        self._context: CachedContext | None = None
        # An abandoned generator ends in whichever thread collects it. It then publishes only if it
        # is still the owner, and under the lock, which whatever uses the context next waits for.
        self._lock = threading.Lock()
        self._owner: _Request | None = None
        self._stepping: _Request | None = None
        self._ignores_prompt_logits = False
        if earlier := _cache_of(llm):
            earlier.close()
        try:
            if llama_cpp.__version__ not in _SUPPORTED_VERSIONS:
                raise Uncacheable(
                    f"llama-cpp-python is {llama_cpp.__version__}; "
                    f"install {' or '.join(_SUPPORTED_VERSIONS)}"
                )
            self._context = CachedContext(llm, tokens_per_segment, settings)
        except Uncacheable as reason:
            self.unsupported = str(reason)
            _log.warning("kvtier: every prompt of %s will be computed: %s", llm.model_path, reason)
        llm._kvtier = self

    def __enter__(self) -> PrefixCache:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def flush(self) -> None:
        """Returns when the daemon has all that was computed so far, or has failed to take it."""
        self._publish()
        if self._context:
            self._context.link.flush()

    def close(self) -> None:
        """Flushes, and leaves the Llama working without kvtier. Closing the Llama does it too."""
        self._publish()
        context, self._context = self._context, None
        if context:
            context.close()

    def leave_scores_unmarked(self) -> None:
        """For a program with `logits_all` that makes only completions and never reads `llm.scores`.

        Setting a row to NaN for every restored token takes longer than the restore. One row is
        enough to tell an echo that it must compute the prompt.
        """
        if self._context:
            self._context.most_marked_rows = 1

    def _publish(self) -> None:
        with self._lock:
            self._owner = None
            if self._context:
                self._context.publish(self.usage)

    def _before_edit(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if not self._stepping:
            self._publish()
        return method(*arguments, **options)

    def _before_close(self, close: Callable[[Any], None], llm: Any) -> None:
        try:
            if not sys.is_finalizing():  # The client's threads have stopped by then.
                self.close()
        finally:
            close(llm)

    def _eval(self, evaluate: Eval, llm: Any, tokens: Sequence[int]) -> None:
        context, request = self._context, self._stepping
        assert context
        if request and not request.prefilled:
            request.prefilled = True
            context.prefill(llm, evaluate, tokens, request.usage, request.all_logits)
        elif request:
            context.compute(llm, evaluate, tokens)
        elif len(tokens) <= 1:  # A step of the program's own decoding loop.
            with self._lock:
                self._owner = None
            context.compute(llm, evaluate, tokens)
        else:
            self._publish()
            self.usage = Usage()
            context.prefill(llm, evaluate, tokens, self.usage, llm._logits_all)
            self._publish()
            self._report(self.usage, [])

    def _generate(self, generate: Callable[..., _Steps], llm: Any, *rest: Any, **kw: Any) -> _Steps:
        began = time.perf_counter()
        steps = generate(llm, *rest, **kw)
        request = _Request(llm._logits_all and not self._ignores_prompt_logits)
        self._publish()
        if request.all_logits and np.isnan(llm._scores[:, 0]).any():
            given = inspect.signature(generate).bind(llm, *rest, **kw).arguments
            if given.get("reset", True):
                llm.reset()  # The context has restored tokens, whose logits were never computed.
        self.usage = request.usage
        times: list[float] = []
        sent = None
        try:
            while True:
                with self._lock:
                    self._owner = self._stepping = request
                try:
                    token = steps.send(sent)
                except StopIteration:
                    return
                finally:
                    self._stepping = None
                times.append(time.perf_counter())
                request.usage.ttft_seconds = times[0] - began
                sent = yield token
        finally:
            if not sys.is_finalizing() and self._lock.acquire(blocking=False):
                try:
                    if self._context and self._owner is request:
                        self._context.publish(request.usage)
                        self._report(request.usage, times)
                finally:
                    self._lock.release()

    def _complete(
        self, complete: Callable[..., Iterator[Any]], llm: Any, *rest: Any, **options: Any
    ) -> Iterator[Any]:
        """Of all completions, only an echo with logprobs reads the logits of the prompt."""
        echoes = options.get("echo") and options.get("logprobs") is not None
        chunks = complete(llm, *rest, **options)
        self._ignores_prompt_logits = not echoes
        try:
            first = next(chunks)
        finally:
            self._ignores_prompt_logits = False
        yield first
        yield from chunks

    def _report(self, usage: Usage, token_times: list[float]) -> None:
        assert self._context
        steps = [after - before for before, after in itertools.pairwise(token_times)]
        had = usage.live_tokens + usage.restored_tokens
        computed = usage.prompt_tokens - had if usage.prefill_seconds else 0
        self._context.link.report(
            ttft_seconds=usage.ttft_seconds,
            tpot_seconds=sum(steps) / len(steps) if steps else None,
            decode_event_seconds=steps[:_MOST_DECODE_EVENTS],
            output_tokens=len(token_times),
            prefill_seconds=usage.prefill_seconds if computed else None,
            prefill_tokens=computed,
            prefill_start_tokens=had,
            last_key=self._context.last_key,
            import_seconds=usage.import_seconds or None,
            export_seconds=usage.export_seconds or None,
        )


def _cache_of(llm: Any) -> PrefixCache | None:
    cache: PrefixCache | None = getattr(llm, "_kvtier", None)
    return cache if cache and cache._context else None


def _dispatch(hook: Any, method: Any, llm: Any, *arguments: Any, **options: Any) -> Any:
    if cache := _cache_of(llm):
        return hook(cache, method, llm, *arguments, **options)
    return method(llm, *arguments, **options)


def _install() -> None:
    _watch.install()
    for name, hook in {
        "eval": PrefixCache._eval,
        "generate": PrefixCache._generate,
        "_create_completion": PrefixCache._complete,
        "reset": PrefixCache._before_edit,
        "save_state": PrefixCache._before_edit,
        "load_state": PrefixCache._before_edit,
        "close": PrefixCache._before_close,
    }.items():
        wrap(llama_cpp.Llama, name, functools.partial(_dispatch, hook))


if llama_cpp.__version__ in _SUPPORTED_VERSIONS:
    _install()
