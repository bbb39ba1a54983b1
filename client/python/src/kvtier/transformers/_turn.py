"""One call of an attached model's `generate`: restore, generate, publish.

A miss runs the very passes that plain `generate` runs. Reading the weights costs about a decode
step, so a call assumes the weights that were last seen, and confirms that only when it matters:
before it uses KV, and after it has computed KV that is to be published or kept.
"""

import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from kvtier.keys import hash_tokens
from kvtier.transformers._binding import Binding
from kvtier.transformers._call import Call, Tokens
from kvtier.transformers._kept import Kept
from kvtier.transformers._lookup import Lookup, least_hit
from kvtier.transformers._recording import Recording
from kvtier.transformers._request import Usage
from kvtier.transformers._span import Span
from kvtier.transformers._support import UnsupportedError
from kvtier.transformers._token_log import TokenLog

# A pass over a cache that is not empty needs an attention mask, and cannot skip the masked half.
# Short passes bound both the mask's size and that waste.
_PASS_TOKENS = 1024
# A call that does the work of fewer decode steps is not worth reading the weights for, just to keep
# its KV. On a CPU, a step takes about as long as the prefill of this many tokens.
_LEAST_KEPT_STEPS = 40
_TOKENS_PER_STEP = 16


def may_gain(call: Call, step: int, kept: Kept | None, on_cpu: bool) -> bool:
    """False if the call is too short to restore, publish or keep anything."""
    least, count = least_hit(call, step, on_cpu), call.most_new_tokens
    return (
        call.width + count > step
        or _is_worth_keeping(call, count)
        or bool(kept and any(kept.shared_tokens(row.tokens) >= least for row in call.rows))
    )


def _is_worth_keeping(call: Call, steps: int) -> bool:
    """A caller's cache always is: only the kept KV can vouch for it when it comes back."""
    return call.cache is not None or steps + call.width // _TOKENS_PER_STEP >= _LEAST_KEPT_STEPS


class Turn:
    """Raises UnsupportedError if it cannot cache the call, and has then changed no argument."""

    @torch.no_grad()
    def __init__(self, binding: Binding, call: Call, kept: Kept | None, usage: Usage) -> None:
        self._started = time.perf_counter()
        self._binding = binding
        self._call = call
        self._id = secrets.token_bytes(8)
        self._log = TokenLog()
        self._confirmed = binding.identifier.weights_look_changed()
        self._request = binding.begin(usage, read_weights=self._confirmed)
        if kept and kept.space is not self._request.space:
            kept = None

        kv = self._request.kv
        if call.cache is not None and not kv.fits(call.cache):
            raise UnsupportedError(
                f"into this {type(call.cache).__name__}", "pass DynamicCache(config=model.config)"
            )
        self._cache = kv.new_cache() if call.cache is None else call.cache
        self._restored = 0
        if self._cache.get_seq_length():
            earlier: Span | None = self._vouch(kept)
            self._request.count_miss(call.width - self._cache.get_seq_length())
        elif earlier := self._restore(kept):
            self._request.kv.adopt(earlier, self._cache)
            self._restored = earlier.end
        self._known = self._cache.get_seq_length()
        self._recording = Recording(
            self._cache,
            earlier,
            shared=call.cache is not None,
            beams=call.copies if call.beams else 1,
            switches=self._request.switches,
        )

    @property
    def logged_reasons(self) -> list[str]:
        return self._request.logged_reasons

    def generate(self, plain: Callable[..., Any]) -> Any:
        call, kv, started = self._call, self._request.kv, time.perf_counter()
        try:
            with self._recording:
                if self._restored and not call.padded:
                    rest = call.input_ids[:, self._restored :].repeat_interleave(call.copies, dim=0)
                    with torch.no_grad():
                        for part in rest.split(_PASS_TOKENS, dim=1)[:-1]:
                            kv.run(self._cache, part)
                output = plain(
                    **self._log.added_to(call.options), **{kv.cache_argument: self._cache}
                )
        except BaseException:
            if self._restored and not self._log.times:  # A refused call leaves the cache empty.
                self._cache.layers[:] = kv.new_cache().layers
            raise
        self._request.usage.prefill_seconds = self._log.times[0] - started
        return output

    @torch.no_grad()
    def finish(self, keep: bool) -> Kept | None:
        """Publishes, and returns what the next call may continue."""
        call, request = self._call, self._request
        try:
            kept = self._publish(keep)
        except (UnsupportedError, torch.cuda.OutOfMemoryError) as error:
            request.give_up(str(error))
            kept = None
        request.report_prefill(
            self._known, (call.width - self._known) * len(call.rows) * call.copies
        )
        request.report_decode(self._started, self._log.times)
        self._binding.end(request)
        return kept

    def _vouch(self, kept: Kept | None) -> Span:
        call, row, length = self._call, self._call.rows[0], self._cache.get_seq_length()
        simple = len(call.rows) == call.copies == 1 and not call.padded and length < call.width
        if not (kept and simple and kept.vouches_for(self._cache, row.tokens)):
            raise UnsupportedError(
                "or publish after a cache whose KV is not that of the previous call",
                "leave the cache out, and kvtier restores the prompt",
            )
        return kept.span.until(length)

    def _restore(self, kept: Kept | None) -> Span | None:
        request = self._request
        # A window of nothing but padding attends evenly to all keys that the layer still has.
        if self._call.right_padded and any(layer.window for layer in request.kv.layers.values()):
            return None
        least = least_hit(self._call, request.kv.step, self._binding.model.device.type == "cpu")
        with Lookup(request, self._call, self._id, kept, least) as lookup:
            if not lookup.is_hit:
                return None
            unchanged = self._confirmed or self._binding.confirm(request)
            self._confirmed = True
            if unchanged:
                return lookup.restore()
        self._request = self._binding.begin(request.usage, read_weights=False)
        return self._restore(None)

    def _publish(self, keep: bool) -> Kept | None:
        call, request = self._call, self._request
        if request.switches.moved:
            request.give_up("the model changed during the call")
        if not request.space:
            return None
        if not (span := self._recording.span()):
            request.usage.reasons.append("something other than the model changed the cache")
            return None
        checked = False
        for tokens, row in self._rows(span):
            keys = hash_tokens(tokens, request.kv.step)
            request.last_key = keys[-1] if keys else b""
            stored = request.stored(keys)
            if stored < len(keys) and request.publishing:
                checked = checked or self._check()
                request.publish(keys, row, stored)
        if not keep or len(call.rows) * call.copies > 1 or not request.space:
            return None
        worth_it = _is_worth_keeping(call, len(self._log.times))
        if checked or self._confirmed or (worth_it and self._check()):
            return Kept(request, tokens, row, copy=call.cache_escapes)
        return None

    def _check(self) -> bool:
        if self._binding.identifier.foreign_code() or not self._binding.confirm(self._request):
            self._request.give_up("the model has changed since it was last checked")
        return self._request.space is not None

    def _rows(self, span: Span) -> Iterator[tuple[Tokens, Span]]:
        """Each row's tokens with their KV. Beams swap rows, so only their prompts are known."""
        call = self._call
        generated = torch.stack(self._log.tokens, dim=1).cpu().numpy()[:, : span.end - call.width]
        rows = range(len(call.rows) * call.copies)
        for number in rows[:: call.copies if call.beams else 1]:
            start, tokens = call.rows[number // call.copies]
            if not call.beams and start + len(tokens) == call.width:
                new = generated[number]
                if len(rows) > 1 and len(ends := np.isin(new, call.end_tokens()).nonzero()[0]):
                    new = new[: ends[0] + 1]
                tokens = np.append(tokens, new)
            yield tokens, span.row(number, start).until(len(tokens))
