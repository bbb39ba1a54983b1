"""The chart against a real control plane. The tests take the kubelet's part."""

import json
import re

import pytest
from chart import CHART, EVERY_VALUE, Refused, helm, render
from control_plane import control_plane
from node import eventually
from pods import SEGMENTS, Engine, await_ready, pod_of


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("plane")) as plane:
        yield plane


@pytest.mark.parametrize("release", ["kvtier", "123", "x" * 53])
def test_the_api_server_accepts_every_value(plane, release):
    objects = render(EVERY_VALUE, release=release)
    del objects["PodMonitor"]  # Its definition comes with the operator.
    plane.create(
        {"apiVersion": "v1", "kind": "List", "items": list(objects.values())}, "--dry-run=server"
    )
    pod_of(objects["DaemonSet"])["hostPid"] = False
    with pytest.raises(Refused, match="unknown field"):
        plane.create(objects["DaemonSet"], "--dry-run=server")


def test_pod_security_objects_only_to_host_paths_and_the_init_container(plane):
    def objections(level, spec):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}
        with pytest.raises(Refused, match="violates PodSecurity") as refusal:
            plane.create(pod, "--dry-run=server", "-n", level)
        return re.sub(r" \(.*?\)", "", str(refusal.value).split(':latest": ')[1]).strip()

    for level in "baseline", "restricted":
        plane.add_namespace(level, level)
    objects = render()
    daemon, engine = pod_of(objects["DaemonSet"]), pod_of(objects["Deployment"])
    assert objections("baseline", daemon) == objections("baseline", engine) == "hostPath volumes"
    del daemon["initContainers"]
    for spec in daemon, engine:
        assert objections("restricted", spec) == "restricted volume types"


class Release:
    """The daemon's release in a cluster of one node."""

    def __init__(self, plane, node):
        self._plane, self._node = plane, node
        plane.add_namespace("kvtier", "privileged")
        plane.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "one"}})

    def install(self, values):
        arguments = ["upgrade", "--install", "kvtier", CHART, "-nkvtier", self._plane.kubeconfig]
        helm(*arguments, values=values)

    def pods(self):
        return self._plane.get("pods", "-nkvtier", "-lapp.kubernetes.io/component=daemon")["items"]

    def start_pod(self):
        """Runs the one pod that the DaemonSet's controller makes."""
        [pod] = eventually(self.pods)
        name = pod["metadata"]["name"]
        binding = {"metadata": {"name": name}, "target": {"name": "one"}}
        self._plane.create({"apiVersion": "v1", "kind": "Binding", **binding}, "-nkvtier")
        files = self._plane.get("configmap/kvtier", "-nkvtier")["data"]
        daemon = await_ready(self._node.start(pod["spec"], files=files))
        # Long enough ago for minReadySeconds.
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}
        patch = json.dumps({"status": {"phase": "Running", "conditions": [ready]}})
        self._plane.kubectl("patch", "pod", name, "-nkvtier", "--subresource=status", "-p", patch)
        return daemon

    def stop_pod(self, daemon):
        """Waits for the controller to end the pod, which gets no successor until it is gone."""
        eventually(lambda: any("deletionTimestamp" in pod["metadata"] for pod in self.pods()))
        assert daemon.stop() == 0
        [pod] = self.pods()
        self._plane.kubectl("delete", "pod", pod["metadata"]["name"], "-nkvtier", "--force")


def test_an_upgrade_under_load_keeps_the_ssd_tier_and_every_byte(plane, node):
    release = Release(plane, node)
    release.install("image: {tag: old}")
    old = release.start_pod()
    engines = [
        Engine(node, "vllm: {connector: {tenant: a}}").await_daemon(),
        Engine(node, "vllm: {connector: {tenant: b}}", first_uid=200000).await_daemon(),
    ]
    # Together over four times the RAM tier. Nothing asks for the idle ones during the upgrade.
    idle, busy = range(100, 124), range(48)

    def await_hits():
        """Until every engine has restored 200 more segments by each of its paths."""
        for engine in engines:
            engine.ask("look")
            wanted = {path: engine.counts[path] + 200 for path in ("region", "staged", "inline")}
            while any(engine.counts[path] < count for path, count in wanted.items()):
                eventually(lambda engine=engine: engine.ask("look")["restored"])

    for engine in engines:
        assert engine.serve(idle)["published"] == len(idle) * SEGMENTS
        engine.ask("start", list(busy))
    await_hits()

    release.install("{image: {tag: new}, config: {ram: 48MiB}}")
    release.stop_pod(old)
    new = release.start_pod()
    assert new.spec["image"] == "kvtier:new"
    assert "RAM 48 MiB" in new.log
    await_hits()

    for engine in engines:
        engine.ask("stop")
        assert engine.counts["refused"] > 0  # The load did run through the gap.
        assert engine.serve(idle)["restored"] == len(idle) * SEGMENTS
        print(dict(engine.counts))

    # A change of the settings alone replaces the pod too.
    release.install("{image: {tag: new}, config: {ram: 48MiB, policy: benefit}}")
    release.stop_pod(new)
    assert "policy benefit" in release.start_pod().log
