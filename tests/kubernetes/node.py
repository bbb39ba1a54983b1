"""Does a kubelet's work for a pod: makes its volumes, and runs its containers in order."""

import itertools
import signal
import time

from container import Container


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} stayed false for {seconds} s"
        time.sleep(0.1)
    return result


class Node:
    def __init__(self, directory):
        self._directory = directory
        self._serial = itertools.count()
        self._containers = []

    def path(self, host_path):
        return self._directory / "root" / host_path.lstrip("/")

    def start(self, pod, *, files=None, secrets=None, first_uid=0, **changes):
        """Runs the init containers, and starts the main one with `changes` to its spec.

        `files` is the ConfigMap's data, and `secrets` has each Secret's by its name.
        """
        volumes = {volume["name"]: self._volume(volume, files) for volume in pod["volumes"]}
        options = {"volumes": volumes, "secrets": secrets, "first_uid": first_uid}

        def run(spec):
            directory = self._new_directory(spec["name"])
            self._containers.append(Container(spec, pod, directory=directory, **options))
            return self._containers[-1]

        for spec in pod.get("initContainers", []):
            run(spec).output()
        [spec] = pod["containers"]
        return run(spec | changes)

    def close(self):
        for container in self._containers:
            if container.process.poll() is None:
                container.stop(signal.SIGKILL)
            print(f"--- {container.spec['name']}\n{container.log}", end="")

    def _new_directory(self, name, mode=0o755):
        path = self._directory / f"{name}-{next(self._serial)}"
        path.mkdir()
        path.chmod(mode)
        return path

    def _volume(self, volume, files):
        if "hostPath" in volume:
            assert volume["hostPath"]["type"] == "DirectoryOrCreate"
            path = self.path(volume["hostPath"]["path"])
            path.mkdir(0o755, parents=True, exist_ok=True)
            return path
        if "emptyDir" in volume:
            return self._new_directory("empty", 0o777)
        path = self._new_directory("config")
        for name, text in files.items():
            (path / name).write_text(text)
        return path
