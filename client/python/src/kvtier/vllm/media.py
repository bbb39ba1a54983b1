"""Tells images, audio and video apart by content. vLLM's hashes know them only by an identifier.

An API caller can choose that identifier: as a `uuid`, in an image's metadata, or with tokens that
were rendered elsewhere. Nothing in it shows reliably whether they did.
"""

import hashlib
import threading
from collections import OrderedDict

from vllm.config import VllmConfig
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.inputs import MultiModalFeatureSpec

from kvtier._engines.faults import FaultLog
from kvtier.vllm.weights import EngineCache

_FEWEST_REMEMBERED = 4096
_UNKNOWN = b""
_NOT_CACHED = "a prompt is cached only up to one of its media"


class Media:
    """vLLM's own caches go by the identifier. So once an identifier has come with two contents,
    the KV of either may have been computed from the other, and neither is saved.

    Thread-safe.
    """

    def __init__(
        self, config: VllmConfig, block_count: int, encoder_cache: EngineCache, faults: FaultLog
    ) -> None:
        remote = config.ec_transfer_config
        self._is_encoded_elsewhere = bool(remote and remote.is_ec_consumer)
        self._lookahead: int = config.num_hash_lookahead_tokens
        self._encoder_cache = encoder_cache
        self._faults = faults
        # So many other media push one out of vLLM's caches too, as each takes a block or more.
        self._capacity = max(_FEWEST_REMEMBERED, 2 * block_count)
        self._digests: OrderedDict[bytes, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def read(self, feature: MultiModalFeatureSpec) -> bytes:
        """A digest of the encoder's input. Empty if the scheduler does not have that input."""
        digest, name = self._digest(feature), _name(feature)
        with self._lock:
            is_consistent = self._digests.pop(name, digest) == digest
            self._digests[name] = digest if is_consistent else _UNKNOWN
            if len(self._digests) > self._capacity:
                self._digests.popitem(last=False)
        return digest

    def is_certain(self, feature: MultiModalFeatureSpec, digest: bytes) -> bool:
        """Whether KV that this engine has or computes for `feature` is that of `digest`."""
        if self._encoder_cache.is_stale:
            reason = "the weights have changed; call reset_encoder_cache"
        elif self._digests.get(_name(feature)) != digest:
            reason = "its id has come with other content before"
        else:
            return True
        self._faults.warn(_NOT_CACHED, reason)
        return False

    def first_token(self, feature: MultiModalFeatureSpec) -> int:
        """The first whose KV depends on it. A draft model's KV depends on the tokens ahead."""
        return max(0, int(feature.mm_position.offset) - self._lookahead)

    def _digest(self, feature: MultiModalFeatureSpec) -> bytes:
        if self._is_encoded_elsewhere or getattr(feature, "is_metadata_only", False):
            reason = "another process encodes it, and finds it by its id"
        elif not feature.data or "address" in feature.data:
            reason = "the scheduler does not see its content; use --mm-processor-cache-type lru"
        else:
            inputs = {name: element.data for name, element in feature.data.items()}
            return bytes.fromhex(MultiModalHasher.hash_kwargs("sha256", **inputs))
        self._faults.warn(_NOT_CACHED, reason)
        return _UNKNOWN


def _name(feature: MultiModalFeatureSpec) -> bytes:
    """Of a fixed size, whatever the caller has sent."""
    return hashlib.sha256(feature.identifier.encode(errors="backslashreplace")).digest()
