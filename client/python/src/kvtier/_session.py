"""An attachment, together with what the worker has set up in that run of the daemon.

That is its open namespaces, its registered regions and its staging areas. A restarted daemon knows
none of them, so they end with the session and are set up again in the next one.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import NamedTuple

from kvtier._areas import host_areas
from kvtier._attachment import Attachment
from kvtier._channel import Canceller
from kvtier._cuda.driver import Device
from kvtier._deadline import Deadline
from kvtier._gpu_staging import GpuStaging
from kvtier._open_namespaces import OpenNamespaces
from kvtier._region_memory import RegionMemory
from kvtier._scope import Scope
from kvtier.errors import CacheError, Code
from kvtier.routes import GpuPath, Route
from kvtier.v1 import cache_pb2 as pb


class _Staged(NamedTuple):
    staging: GpuStaging
    reason: str


class Session(Attachment):
    """Thread-safe. Methods raise CacheError."""

    def __init__(self, runtime_dir: str) -> None:
        super().__init__(runtime_dir)
        self.namespaces = OpenNamespaces(self)
        self.host_areas = host_areas(self)
        self._regions: dict[int, _Staged | None] = {}
        self._changing_regions = threading.Lock()

    def close(self) -> None:
        super().close()
        self.host_areas.close()
        for staged in filter(None, self._regions.copy().values()):
            staged.staging.close()

    def register(self, region: RegionMemory, deadline: Deadline) -> GpuStaging | None:
        """Registers the region if this session has not yet done so.

        Returns None if the daemon copies to the region itself, or else the GPU's staging areas.
        """
        if region.id not in self._regions or region.unregistered:
            with self._change_regions(deadline):
                if region.unregistered:
                    raise CacheError(Code.INVALID_ARGUMENT, "the region has been unregistered")
                if region.id not in self._regions:
                    self._regions[region.id] = self._share_or_stage(region, deadline)
        staged = self._regions.get(region.id)
        return staged.staging if staged else None

    def route(self, region: RegionMemory) -> Route | None:
        if region.device is None or region.id not in self._regions:
            return None
        staged = self._regions.get(region.id)
        return staged.staging.route(staged.reason) if staged else Route(GpuPath.DIRECT, "")

    def unregister(self, region_id: int, deadline: Deadline) -> None:
        """Sent even if Register seemed to fail, since it may only have timed out.

        The daemon then refuses that Register, should it still arrive.
        """
        with self._change_regions(deadline):
            staged = self._regions.pop(region_id, None)
            if staged and not self._staging_on(staged.staging.device):
                staged.staging.close()
        self.send_unregister(region_id, deadline)

    def _share_or_stage(self, region: RegionMemory, deadline: Deadline) -> _Staged | None:
        try:
            give = functools.partial(self.give, deadline)
            request = region.register_request(give, self.attached.smallest_direct_piece_bytes)
            self.call("Register", request, pb.RegisterReply, deadline)
            return None
        except CacheError as error:
            if region.device is None or error.code != Code.FAILED_PRECONDITION:
                raise
            reason = error.message
        staging = self._staging_on(region.device)
        return _Staged(staging or GpuStaging(self, region.device, reason, deadline), reason)

    def _staging_on(self, device: Device) -> GpuStaging | None:
        in_use = (staged.staging for staged in self._regions.values() if staged)
        return next((staging for staging in in_use if staging.device is device), None)

    @contextlib.contextmanager
    def _change_regions(self, deadline: Deadline) -> Iterator[None]:
        if not self._changing_regions.acquire(timeout=deadline.left):
            raise CacheError(Code.DEADLINE_EXCEEDED, "the daemon did not take a region in time")
        try:
            yield
        finally:
            self._changing_regions.release()


class SessionScope(Scope):
    """The scope of a transfer that also uses the session's namespaces, regions or areas."""

    def __init__(
        self, session: Session, deadline: Deadline, canceller: Canceller | None = None
    ) -> None:
        super().__init__(session, deadline, canceller)
        self.session = session
