"""A private kvtierd for tests, benchmarks and demos."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Daemon:
    """Runs the `kvtierd` of `bin_dir` in a new directory, which `close` removes.

    The directory is in $TMPDIR or /var/tmp. With `--ssd` among the flags, so is the SSD tier.
    Root can have it run as another `user`, by number.
    """

    def __init__(
        self,
        bin_dir: Path,
        *flags: str,
        env: Mapping[str, str] | None = None,
        user: int | None = None,
    ) -> None:
        self._bin_dir = bin_dir
        self._flags = flags
        self._user = user
        parent = os.environ.get("TMPDIR") or "/var/tmp"  # /tmp often refuses O_DIRECT.
        self.directory = Path(tempfile.mkdtemp(prefix="kvtier-", dir=parent))
        self._env = {**os.environ, "XDG_STATE_HOME": f"{self.directory}/state", **(env or {})}
        self.runtime_dir = self.directory / "run"
        self.ssd_dir = self.directory / "ssd"
        self.log = self.directory / "log"
        self._process: subprocess.Popen[bytes] | None = None
        try:
            if user is not None:
                os.chown(self.directory, user, user)
            self.start()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Daemon:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        if self._process is None:
            raise RuntimeError("the daemon is not running; call start")
        return self._process.pid

    def start(self, *flags: str) -> None:
        """Kills any earlier run, and returns once the new one serves. Flags replace the old."""
        self.kill()
        self._flags = flags or self._flags
        command: list[str | Path] = [self._bin_dir / "kvtierd", *self._flags]
        command += ["--runtime-dir", self.runtime_dir]
        command += ["--metrics", "off"] if "--metrics" not in self._flags else []
        command += ["--ssd-dir", self.ssd_dir, "--min-free", "0"] if "--ssd" in self._flags else []
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                command, stdout=log, stderr=log, env=self._env, user=self._user, group=self._user
            )
        deadline = time.monotonic() + 60
        while self._run("status").returncode != 0:
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"kvtierd did not start: {self.log.read_text()}")
            time.sleep(0.01)

    def kill(self) -> None:
        """As `kill -9`."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def freeze(self) -> None:
        os.kill(self.pid, signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def thaw(self) -> None:
        os.kill(self.pid, signal.SIGCONT)

    def command(self, *arguments: str) -> Any:
        """The JSON answer of `kvtier ARGUMENTS`, such as "status" or "flush"."""
        ran = self._run(*arguments)
        if ran.returncode != 0:
            raise RuntimeError(f"kvtier {arguments[0]} failed: {ran.stderr}")
        return json.loads(ran.stdout)

    def close(self) -> None:
        self.kill()
        shutil.rmtree(self.directory)

    def _run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [f"{self._bin_dir}/kvtier", *arguments, f"--runtime-dir={self.runtime_dir}"]
        return subprocess.run([*command, "--json"], capture_output=True, text=True, env=self._env)
