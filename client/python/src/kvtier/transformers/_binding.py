"""A model's link to the daemon, which `attach` and PrefixCache both work through."""

import logging
import threading
import time
from collections.abc import Iterable
from typing import Any

from kvtier._engines.faults import FaultLog
from kvtier.client import Client
from kvtier.errors import CacheError
from kvtier.namespace import Namespace
from kvtier.transformers._device_route import DeviceRoute
from kvtier.transformers._identity import Identifier
from kvtier.transformers._kv import ModelKv
from kvtier.transformers._request import Request, Usage
from kvtier.transformers._room import Room
from kvtier.transformers._routes import HostRoute, Route

_log = logging.getLogger("kvtier")


class Binding:
    """Thread-safe. Calls that look at the model raise UnsupportedError if it cannot be cached."""

    def __init__(
        self,
        identifier: Identifier,
        client: Client | None,
        timeout: float,
        gpu: int | None,
        keeps_room: bool = True,
    ) -> None:
        self._keeps_room = keeps_room
        self.identifier = identifier
        self._timeout = timeout
        self._gpu = gpu
        self._owns_client = client is None
        self._client = client or Client()
        self._lock = threading.Lock()
        self._space: Namespace | None = None
        self._uncached_space: Namespace | None = None
        """For `count_misses`, while no request has the namespace open."""
        self._faults = FaultLog(_log)
        self._route: tuple[object, Route] | None = None

    @property
    def model(self) -> Any:
        return self.identifier.model

    def prepare(self) -> None:
        """Hashes the weights, and takes GPU buffers before torch's allocator has all the memory."""
        with self._lock:
            self._route_for(self.identifier.current().kv)

    def close(self) -> None:
        self._space = self._uncached_space = self._route = None
        if self._owns_client:
            self._client.close()

    def obstacle(self) -> CacheError | str | None:
        """Why nothing can be restored or published just now."""
        return self._client.check_daemon() or self.identifier.foreign_code()

    def begin(
        self, usage: Usage, *, read_weights: bool, obstacle: CacheError | str | None = None
    ) -> Request:
        """Without `read_weights`, call `confirm` before restoring. Always do before publishing."""
        started = time.perf_counter()
        with self._lock:
            identity = self.identifier.current(read_weights=read_weights)
            usage.check_seconds += read_weights * (time.perf_counter() - started)
            request = Request(
                self._client, self._route_for(identity.kv), identity, usage, self._faults
            )
        if obstacle:
            request.give_up(obstacle)
        else:
            request.open(self._space)
        return request

    def count_misses(self, lengths: Iterable[int]) -> None:
        """For prompts too short for a request. It looks neither at the model nor at the daemon."""
        space = self._space or self._uncached_space
        if (spec := self.identifier.last_spec) is None:
            return
        if space is None or space.spec is not spec or space.error:
            self._space, space = None, Namespace(spec)
            self._uncached_space = space
        for tokens in lengths:
            self._client.count_miss(space, tokens)

    def confirm(self, request: Request) -> bool:
        """Reads the weights, and tells whether the model is the one that the request began with."""
        started = time.perf_counter()
        with self._lock:
            same = self.identifier.current().spec is request.spec
        request.usage.check_seconds += time.perf_counter() - started
        return same

    def end(self, request: Request) -> None:
        self._space, self._uncached_space = request.space, None

    def _route_for(self, kv: ModelKv) -> Route:
        """The same one until the model moves or its segments change."""
        device, position_bytes = self.model.device, sum(kv.segment_bytes)
        on_gpu = device.type == "cuda"
        uses_gpu = on_gpu or self._gpu is not None
        needs = (device, position_bytes if uses_gpu else kv)
        if self._route and self._route[0] == needs:
            return self._route[1]
        room = Room(self._client, kv) if self._keeps_room and not uses_gpu else None
        route: Route = HostRoute(self._client, self._timeout, room)
        if uses_gpu:
            gpu = device.index if self._gpu is None else self._gpu
            try:
                route = DeviceRoute(self._client, self._timeout, gpu, position_bytes, on_gpu)
            except CacheError as error:
                _log.warning("kvtier copies KV through host tensors, which is slower: %s", error)
        self._route = (needs, route)
        return route
