"""Runs tests/client/scenarios/faults.txt, which explains its format, against both clients."""

import itertools
import json
import re
import shlex
import subprocess
import threading
import time
from pathlib import Path

import pytest
from scenario_worker import BLOCK, BLOCKS, PythonWorker, payload
from support import BIN_DIR, ROOT, damage, eventually

DEFAULTS = {
    "timeout": 30,
    "path": "region",
    "prompt": 1,
    "space": "main",
    "lease": "main",
    "have": 0,
    "request": "",
    "lease_seconds": 30,
    "first": 0,
    "end": BLOCKS,
    "size": BLOCK,
    "shift": 0,
    "group": 0,
    "shard": 0,
    "keys": BLOCKS,
    "key_bytes": 8,
    "tokens": 16,
    "blocks": BLOCKS,
    "sealed": 1,
    "ttft": 1,
}
FLAGS = ("--policy", "lru", "--ram", "4MiB", "--ssd", "16MiB")
SLACK = 1.5  # How long a step may outlast its timeout on a busy machine.
LONGEST_STEP = 10  # Far less than the default timeout: no step may need to wait for that.


class CppWorker:
    def __init__(self):
        command = [BIN_DIR / "kvtier-scenario-worker"]
        self._process = subprocess.Popen(command, stdin=-1, stdout=-1, text=True)
        self.pid = self._process.pid

    def take(self, step):
        watchdog = threading.Timer(60, self._process.kill)
        watchdog.start()
        print(json.dumps(step), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        watchdog.cancel()
        assert line, f"the worker hung or crashed, with code {self._process.wait()}"
        return json.loads(line)

    def end(self):
        try:
            self._process.communicate(timeout=LONGEST_STEP)
        finally:
            self._process.kill()
        assert self._process.returncode == 0


def scenarios():
    """Yields a scenario once for each combination of the words in the braces of its title."""
    text = (ROOT / "tests/client/scenarios/faults.txt").read_text()
    for block in re.sub(r"(?m)^#.*", "", text).split("\n== ")[1:]:
        title, *lines = filter(None, block.splitlines())
        for words in itertools.product(*(each.split(",") for each in re.findall("{(.*?)}", title))):
            name = re.sub("{.*?}", "{}", title).format(*words)
            yield pytest.param([line.format(None, *words) for line in lines], id=name)


def fields_of(words):
    return dict(word.split("=", 1) for word in words)


class Run:
    def __init__(self, worker, daemon):
        self._worker = worker
        self._daemon = daemon
        self._timer = None
        self._other_arenas = self._count_arenas()

    def follow(self, line):
        action, _, expectation = line.partition("->")
        words = shlex.split(action)
        expected = {"error": "OK", **fields_of(shlex.split(expectation))}
        if words[0] == "eventually":
            eventually(lambda: not differences(self._act(*words[1:]), expected))
        else:
            reply = self._act(*words)
            assert not differences(reply, expected), f"{line} gave {reply}"

    def _act(self, verb, *words):
        if verb == "daemon":
            return {"error": "OK", **(self._order_daemon(*words) or {})}
        if verb == "sleep":
            time.sleep(float(words[0]))
            return {"error": "OK"}
        if verb == "mappings":
            return {"error": "OK", "arenas": self._count_arenas() - self._other_arenas}
        step = {**DEFAULTS, "runtime_dir": str(self._daemon.runtime_dir)}
        for name, text in fields_of(words).items():
            step[name] = text if isinstance(step[name], str) else json.loads(text)
        started = time.monotonic()
        reply = self._take_composite(verb, step)
        assert time.monotonic() - started < min(step["timeout"] + SLACK, LONGEST_STEP), verb
        return reply

    def _take_composite(self, verb, step):
        def take(*verbs):
            for each in verbs:
                reply = self._worker.take({**step, "verb": each})
                if reply["error"] != "OK":
                    break
            return reply

        in_region = step["path"] == "region"
        if verb == "set_up":
            return take("connect", "open", "register")
        if verb == "publish":
            return take("fill", *(("start_publish", "wait_publish") if in_region else ("store",)))
        if verb == "load":
            reply = take("wipe", *(("start_load", "wait_load") if in_region else ("restore",)))
            if reply["error"] == "OK":
                assert all(take("memory")["right"][step["first"] : reply["valid"]]), "wrong bytes"
            return reply
        return take(verb)

    def _order_daemon(self, order, *words):
        daemon = self._daemon
        if self._timer:
            self._timer.join()
        match order:
            case "kill" | "freeze" | "thaw":
                getattr(daemon, order)()
            case "kill_soon":
                self._timer = threading.Timer(0.15, daemon.kill)
                self._timer.start()
            case "start":
                daemon.start(*FLAGS, *words)
            case "damage":
                damage(daemon.ssd_dir, payload(DEFAULTS["prompt"], int(words[0])).tobytes())
            case "link":
                Path(words[0]).symlink_to(daemon.runtime_dir)
            case _:
                return daemon.command(order, *words)

    def _count_arenas(self):
        return Path(f"/proc/{self._worker.pid}/maps").read_text().count("kvtier-arena")


def differences(reply, expected):
    def matches(name, wanted):
        if name == "message":
            return wanted in reply[name]
        return str(reply.get(name)).lower() in wanted.lower().split("|")

    return [name for name, wanted in expected.items() if not matches(name, wanted)]


@pytest.mark.parametrize("lines", list(scenarios()))
@pytest.mark.parametrize("make_worker", [CppWorker, PythonWorker], ids=["c++", "python"])
def test_fault_scenario(make_worker, lines, start_daemon, tmp_path):
    daemon, worker = start_daemon(*FLAGS), make_worker()
    try:
        run = Run(worker, daemon)
        for line in lines:
            run.follow(line.replace("$TMP", str(tmp_path)))
    finally:
        worker.end()
