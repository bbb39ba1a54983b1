"""The images' contents at work, each container in namespaces of its own."""

import os
import shutil
import signal
import stat
from pathlib import Path

import pytest
import yaml
from chart import Refused, render
from container import IMAGES
from node import eventually
from pods import SEGMENTS, Engine, await_ready, launch, start_daemon

PROMPTS = range(6)
ALL = len(PROMPTS) * SEGMENTS


def test_the_image_has_certificates_and_no_machine_id_or_systemd():
    root = IMAGES / "kvtier:new/root"
    assert (root / "etc/ssl/certs/ca-certificates.crt").stat().st_size > 0
    assert not (root / "etc/machine-id").exists()
    assert not (root / "lib/systemd/systemd").exists()


def test_an_engine_that_starts_first_hits_with_nothing_shared_but_the_sockets(node):
    engine = Engine(node, first_uid=200000)  # Its user is unknown in the daemon's namespace.
    assert engine.serve([0])["refused"] == 1
    daemon = start_daemon(node)
    assert engine.await_daemon().serve(PROMPTS)["published"] == ALL
    assert engine.serve(PROMPTS)["restored"] == ALL

    pids = os.getpid(), daemon.pid, engine.container.pid
    for kind in "user", "pid", "ipc", "mnt", "net":
        assert len({os.readlink(f"/proc/{pid}/ns/{kind}") for pid in pids}) == 3
    for pid, uid in (daemon.pid, 9477), (engine.container.pid, 202000):
        facts = Path(f"/proc/{pid}/status").read_text()
        for fact in f"Uid:\t{uid}\t", f"CapEff:\t{0:016}", "Seccomp:\t2", f"NSpid:\t{pid}\t1\n":
            assert fact in facts
    assert f"\nkvtier_requests_total {2 * len(PROMPTS) + 1}\n" in daemon.get("/metrics", "metrics")


def test_the_cpp_client_hits_from_another_pod(node):
    trace = "".join(
        f'{{"timestamp": 0, "input_length": 1024, "output_length": 1, "hash_ids": [0, {last}]}}\n'
        for last in (1, 2, 1)
    )
    start_daemon(node)
    arguments = ["replay", "-", "--bytes-per-token=1024", "--json"]
    replay = launch(node, render(), command=["kvtier-bench"], args=arguments)
    replay.process.stdin.write(trace)
    report = yaml.safe_load(replay.output())
    assert (report["hit_tokens"], report["wrong_segments"]) == (3 * 512, 0)


def test_an_engine_needs_the_group_and_cannot_reach_the_admin_socket(node):
    start_daemon(node, "{user: 1234, group: 4321}")
    outsider, member = Engine(node), Engine(node, "group: 4321")
    assert outsider.serve([0])["refused"] == 1
    assert "ermission" in outsider.error
    assert member.await_daemon().serve([0])["published"] == SEGMENTS
    connect = "import socket; socket.socket(socket.AF_UNIX).connect('/run/kvtier/admin.sock')"
    with pytest.raises(Refused, match="PermissionError"):
        member.container.exec("python3", "-c", connect)


@pytest.mark.parametrize("member", ["users: [2000]", "groups: [3000]"])
def test_a_tenant_is_bound_to_the_ids_of_a_pod(node, member):
    start_daemon(node, "config: {tenants: {a: {" + member + "}}}")
    values = "vllm: {user: %d, connector: {tenant: a}}"
    outsider = Engine(node, values % 2001)
    insider = Engine(node, values % 2000, groups=[3000]).await_daemon()
    assert insider.serve(PROMPTS)["published"] == ALL
    eventually(lambda: outsider.serve([0])["refused"] and "bound" in outsider.error)
    assert outsider.counts["restored"] == 0


def test_an_odd_tenant_name_reaches_the_engine_unchanged(node):
    tenant = 'it\'s "$$(HOME)" $(USER)'
    engine = Engine(node, yaml.safe_dump({"vllm": {"connector": {"tenant": tenant}}}))
    engine.ask("look")
    argument = Path(f"/proc/{engine.container.pid}/cmdline").read_text().split("config=")[1]
    assert yaml.safe_load(argument.strip("\0"))["kv_connector_extra_config"] == {"tenant": tenant}


def test_a_killed_engine_is_forgotten(node):
    daemon = start_daemon(node)
    engine = Engine(node).await_daemon()
    engine.ask("start", list(PROMPTS))
    maps = Path(f"/proc/{daemon.pid}/maps")
    eventually(lambda: "kvtier-region" in maps.read_text())
    engine.container.stop(signal.SIGKILL)
    eventually(lambda: "kvtier-region" not in maps.read_text())


@pytest.mark.parametrize(("profile", "refused"), [("RuntimeDefault", True), ("Unconfined", False)])
def test_the_ssd_tier_works_with_and_without_io_uring(node, profile, refused):
    values = f"seccompProfile: {{type: {profile}}}"
    daemon = start_daemon(node, values)
    assert ("io_uring is refused" in daemon.log) == refused
    engine = Engine(node).await_daemon()
    engine.serve(PROMPTS)
    assert daemon.stop() == 0
    start_daemon(node, values)
    assert engine.await_daemon().serve(PROMPTS)["restored"] == ALL


def test_an_invalidation_outlives_the_pod_its_image_and_a_reboot(node):
    # With no SSD tier and an emptied /run, only the state directory remembers.
    values = "{hostPaths: {ssd: []}, config: {ssd: 0}, vllm: {model: m}, image: {tag: %s}}"
    daemon = start_daemon(node, values % "old")
    engine = Engine(node, values % "old").await_daemon()
    daemon.exec("kvtier", "invalidate", "m", "--yes")
    daemon.stop(signal.SIGKILL)
    for file in node.path("/run/kvtier").iterdir():
        file.unlink()
    start_daemon(node, values % "new")
    eventually(lambda: engine.serve([0])["refused"] and "invalidated" in engine.error)
    assert Engine(node, values % "new").await_daemon().serve([0])["published"] == SEGMENTS


@pytest.mark.parametrize("values", ["", "hostPaths: {runtime: /run/other}"])
def test_a_second_daemon_on_the_same_directories_leaves_the_first_alone(node, values):
    first = start_daemon(node)
    engine = Engine(node).await_daemon()
    engine.serve(PROMPTS)
    with pytest.raises(Refused, match="held by another kvtierd"):
        launch(node, render(values)).output()
    await_ready(first)
    assert engine.serve(PROMPTS)["restored"] == ALL


def test_a_lost_disk_fails_no_probe(node):
    daemon = start_daemon(node)
    shutil.rmtree(node.path("/var/cache/kvtier"))
    eventually(lambda: daemon.probe("liveness").startswith("degraded"))
    assert daemon.probe("readiness")
    engine = Engine(node).await_daemon()
    engine.serve(PROMPTS)
    assert engine.serve(PROMPTS)["restored"] == ALL


@pytest.mark.parametrize(("owner", "message"), [(0, "holds precious"), (999, "the user 999")])
def test_a_directory_of_somebody_elses_is_not_taken(node, owner, message):
    directory = node.path("/var/cache/kvtier")
    (directory / "precious").mkdir(parents=True)
    os.chown(directory, owner, owner)
    with pytest.raises(Refused, match=f"/var/cache/kvtier .*{message}"):
        start_daemon(node)
    assert (directory.stat().st_uid, stat.S_IMODE(directory.stat().st_mode)) == (owner, 0o755)


def test_a_newly_formatted_disk_is_taken(node):
    node.path("/var/cache/kvtier/lost+found").mkdir(0o700, parents=True)
    start_daemon(node)
    assert node.path("/var/cache/kvtier/kvtier.data").exists()
