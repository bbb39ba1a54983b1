"""A request's keys: vLLM's block hashes, joined with the content of what those only name."""

import hashlib

from vllm.v1.request import Request

from kvtier.vllm.adapters import Adapters
from kvtier.vllm.geometry import Geometry
from kvtier.vllm.media import Media


class RequestKeys:
    """The scheduler's thread and a lookup's may use it at the same time."""

    def __init__(
        self, request: Request, geometry: Geometry, adapters: Adapters, media: Media
    ) -> None:
        self._request = request
        self._geometry = geometry
        self._adapters = adapters
        self._media = media
        self._media_digests: dict[int, bytes] = {}
        self.last_looked_up = b""

    def read_inputs(self) -> None:
        """Does the slow part of `first` in advance."""
        self._adapters.identify(self._request.lora_request)
        self.read_media()

    def read_media(self) -> None:
        """Must come before the request runs, even if it goes past the cache."""
        features = self._request.mm_features
        for index in range(len(self._media_digests), len(features)):
            self._media_digests[index] = self._media.read(features[index])

    def first(self, length: int) -> list[bytes]:
        """Fewer than `length` if vLLM has not hashed that far, or the rest must not be cached."""
        if (adapter := self._adapters.identify(self._request.lora_request)) is None:
            return []
        step = self._geometry.hashes_per_segment
        hashes = self._request.block_hashes[step - 1 : length * step : step]
        if not adapter and not self._request.mm_features:
            return list(hashes)
        salts = [adapter] * len(hashes)
        for index, feature in enumerate(self._request.mm_features):
            start = self._media.first_token(feature) // self._geometry.tokens_per_segment
            if start >= len(salts):
                break
            digest = self._media_digests.get(index)
            if digest and self._media.is_certain(feature, digest):
                salts[start:] = [hashlib.sha256(salts[start] + digest).digest()] * len(
                    salts[start:]
                )
            else:
                del salts[start:]
        return [
            hashlib.sha256(salt + each).digest() if salt else each
            for salt, each in zip(salts, hashes, strict=False)
        ]
