"""Reports each request's prefill, TTFT and TPOT, as the scheduler sees them."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from vllm.v1.request import Request

from kvtier import Client, Hint, Namespace, RequestReport

_MOST_QUEUED_REPORTS = 1024  # They pile up behind a hung daemon.


@dataclass
class _Run:
    request: Request
    start_tokens: int
    started: float
    first_token: float | None = None


class Timings:
    """Uses the wall clock, as `Request.arrival_time` does."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._prefilling: dict[str, _Run] = {}
        self._decoding: dict[str, _Run] = {}
        self._thread = ThreadPoolExecutor(1, "kvtier-report")
        self._room = threading.Semaphore(_MOST_QUEUED_REPORTS)

    def note_start(self, request: Request) -> None:
        if not request.num_preemptions and not request.resumable:
            run = _Run(request, request.num_computed_tokens, time.time())
            self._prefilling[request.request_id] = run

    def note_first_tokens(self) -> None:
        for request_id, run in list(self._prefilling.items()):
            if run.request.num_output_tokens:
                run.first_token = time.time()
                self._decoding[request_id] = self._prefilling.pop(request_id)

    def note_end(self, request: Request, space: Namespace, last_key: bytes, hint: Hint) -> None:
        self.note_first_tokens()
        self._prefilling.pop(request.request_id, None)
        run = self._decoding.pop(request.request_id, None)
        if run is None or run.first_token is None:
            return
        later_tokens = request.num_output_tokens - 1
        ran_once = not request.num_preemptions
        report = RequestReport(
            ttft_seconds=run.first_token - request.arrival_time,
            tpot_seconds=(time.time() - run.first_token) / later_tokens if later_tokens else None,
            output_tokens=request.num_output_tokens,
            prefill_seconds=run.first_token - run.started if ran_once else None,
            prefill_tokens=request.num_prompt_tokens - run.start_tokens if ran_once else 0,
            prefill_start_tokens=run.start_tokens,
            namespace=space,
            last_key=last_key,
            hint=hint if last_key else Hint.NONE,
        )
        if self._room.acquire(blocking=False):
            sent = self._thread.submit(self._client.report, report)
            sent.add_done_callback(lambda _: self._room.release())

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
