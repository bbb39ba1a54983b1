"""What the chart renders, and what the daemon makes of it."""

import json

import pytest
import tomllib
import yaml
from chart import CHART, EVERY_VALUE, Refused, helm, render, run
from cloudcoil.models.prometheus_operator.v1 import PodMonitor
from node import eventually
from pods import checked_settings, launch, pod_of, start_daemon

ODD_NAMES = ["a.b", 'say "hi"', "x]\n[y", "007", "no", "$$(HOME)", "{{ 1 }}", "<é😀>\\", "\t\u2028"]


def settings_of(objects):
    return tomllib.loads(objects["ConfigMap"]["data"]["kvtier.toml"])


@pytest.mark.parametrize("values", ["", EVERY_VALUE], ids=["few", "every"])
def test_the_chart_passes_helms_lint(values):
    assert "WARNING" not in helm("lint", "--strict", CHART, values=values)


def test_the_defaults_need_only_an_image_and_suit_the_daemon(node):
    with pytest.raises(Refused, match=r"image\.repository is empty"):
        run("helm", "template", CHART)
    text = run("helm", "template", CHART, "--set=image.repository=kvtier")
    objects = {item["kind"]: item for item in yaml.safe_load_all(text)}
    assert set(objects) == {"ConfigMap", "DaemonSet"}
    pod = pod_of(objects["DaemonSet"])
    for container in pod["initContainers"] + pod["containers"]:
        version = container["image"].removeprefix("kvtier:")
        container["image"] = "kvtier:new"
    settings = checked_settings(node, objects)
    assert (settings["ram"], settings["max_segments"]) == ("8GiB", 4194304)
    printed = node.start(pod, files=objects["ConfigMap"]["data"], args=["--version"]).output()
    assert printed == f"kvtierd {version}\n"


def test_no_pod_shares_a_host_namespace_and_only_the_engine_claims_gpus():
    objects = render(EVERY_VALUE)
    for kind, gpus in ("DaemonSet", None), ("Deployment", 2):
        pod = pod_of(objects[kind])
        assert not {"hostPID", "hostIPC", "hostNetwork"} & set(pod)
        assert pod["enableServiceLinks"] is False
        assert pod["containers"][0]["resources"]["limits"].get("nvidia.com/gpu") == gpus


def test_the_pod_monitor_fits_the_operators_schema_and_the_alert_rules():
    objects = render(EVERY_VALUE)
    monitor = objects["PodMonitor"]
    # The model drops a field that it does not know.
    assert (
        PodMonitor.model_validate(monitor).model_dump(by_alias=True, exclude_unset=True) == monitor
    )
    wanted = monitor["spec"]["selector"]["matchLabels"].items()
    assert wanted <= objects["DaemonSet"]["spec"]["template"]["metadata"]["labels"].items()
    assert not wanted <= objects["Deployment"]["spec"]["template"]["metadata"]["labels"].items()
    [endpoint] = monitor["spec"]["podMetricsEndpoints"]
    [port] = pod_of(objects["DaemonSet"])["containers"][0]["ports"]
    assert endpoint["port"] == port["name"]
    [job] = [
        rule["replacement"] for rule in endpoint["relabelings"] if rule["targetLabel"] == "job"
    ]
    assert f'up{{job="{job}"}}' in (CHART.parents[1] / "prometheus-rules.yml").read_text()


@pytest.mark.parametrize(
    ("values", "flags"),
    [
        ("config: {max_segments: 2000000, io_uring: off, policy: benefit}", []),
        ("config: {max-segments: '2000000', io-uring: 'off', policy: benefit, gpu: null}", []),
        ("", ["--set=config.max_segments=2000000,config.io_uring=false,config.policy=benefit"]),
    ],
)
def test_settings_reach_the_daemon_however_they_are_typed(node, values, flags):
    settings = checked_settings(node, render(values, *flags))
    wanted = {"max_segments": 2000000, "io_uring": False, "policy": "benefit"}
    assert wanted.items() <= settings.items()


def test_a_mistyped_setting_gets_the_daemons_own_message(node):
    with pytest.raises(Refused, match="did you mean min_free"):
        checked_settings(node, render("config: {min_fre: 1GiB}"))


def test_odd_tenant_names_stay_text():
    tenants = {name: {"weight": 2, "users": [1000000, "kvtier"]} for name in ODD_NAMES}
    found = settings_of(render(yaml.safe_dump({"config": {"tenants": tenants}})))["tenants"]
    assert json.dumps(found, sort_keys=True) == json.dumps(tenants, sort_keys=True)  # 2 is not 2.0.


def test_the_daemon_reads_every_key_of_a_tenant(node):
    sizes = {
        "ram_reserve": "8MiB",
        "ram_limit": "32MiB",
        "ssd_reserve": "64MiB",
        "ssd_limit": "1GiB",
    }
    tenants = {name: {"weight": 2} for name in ODD_NAMES if name.isprintable()}
    tenants["all"] = {"weight": 3, "users": [1000000], "groups": [2000000], **sizes}
    daemon = start_daemon(node, yaml.safe_dump({"config": {"tenants": tenants}}))
    found = {
        one["name"]: one for one in json.loads(daemon.exec("kvtier", "ls", "--json"))["tenants"]
    }
    assert set(found) == set(tenants)
    assert (found["all"]["weight"], found["all"]["bound"]) == (3, True)
    assert found["all"]["ram"] == {"reserve_bytes": 8 << 20, "limit_bytes": 32 << 20}
    assert found["all"]["ssd"] == {"reserve_bytes": 64 << 20, "limit_bytes": 1 << 30}


def test_a_shared_store_gets_its_credentials_from_the_secret(node):
    # The address is the pod's own loopback, where nothing listens.
    variables = {"AWS_ENDPOINT_URL": "http://127.0.0.1:9000"}
    objects = render("{config: {remote: 's3://bucket/prefix'}, credentialsSecret: store}")
    with pytest.raises(Refused, match="S3 needs credentials"):
        checked_settings(node, objects, secrets={"store": variables})
    variables |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "hunter2"}
    settings = checked_settings(node, objects, secrets={"store": variables})
    assert settings["remote"] == "s3://bucket/prefix"
    assert "hunter2" not in str(settings)


@pytest.mark.parametrize("remote", ["s3://bucket", "valkey://127.0.0.1"])
def test_a_shared_store_that_is_down_fails_no_probe(node, remote):
    variables = {"AWS_ENDPOINT_URL": "http://127.0.0.1:9000", "AWS_ACCESS_KEY_ID": "test"}
    variables |= dict.fromkeys(["AWS_SECRET_ACCESS_KEY", "VALKEYCLI_AUTH"], "hunter2")
    objects = render(f"{{config: {{remote: '{remote}'}}, credentialsSecret: store}}")
    daemon = launch(node, objects, secrets={"store": variables})
    eventually(lambda: daemon.probe("startup"))
    assert daemon.probe("liveness")
    assert daemon.stop() == 0
    assert "hunter2" not in daemon.log


def test_odd_paths_reach_the_init_container_and_the_daemon_unchanged(node):
    disks = ["/mnt/it's #1", '/mnt/"$$(PATH)"']
    objects = render(yaml.safe_dump({"hostPaths": {"ssd": disks}}))
    assert checked_settings(node, objects)["ssd_dir"] == [f"/node{disk}" for disk in disks]
    assert [node.path(disk).stat().st_uid for disk in disks] == [9477, 9477]


def test_the_ssd_tier_can_be_turned_off(node):
    assert (
        checked_settings(node, render("{hostPaths: {ssd: []}, config: {ssd: 0}}"))["ssd_dir"] == []
    )


@pytest.mark.parametrize(
    ("ram", "limit"),
    [
        *[(one, "1282Mi") for one in ("1GiB", "1Gi", "1g", "1024 MiB", " .0009765625TiB ")],
        ("1GB", "1212Mi"),
        ("1.5G", "1795Mi"),
    ],
)
def test_the_memory_limit_follows_the_ram_tier(node, ram, limit):
    objects = render(yaml.safe_dump({"config": {"ram": ram}, "memoryOverhead": "256Mi"}))
    resources = pod_of(objects["DaemonSet"])["containers"][0]["resources"]
    assert resources["limits"]["memory"] == resources["requests"]["memory"] == limit
    # The daemon gives the segments all that the limit leaves beside RAM and its own 64 MiB.
    room = checked_settings(node, objects)["max_segments"] * 300
    assert 191 << 20 < room < 193 << 20


def test_too_little_memory_overhead_is_refused_by_the_daemon(node):
    with pytest.raises(Refused, match="more than the cgroup's limit"):
        checked_settings(node, render("memoryOverhead: 32Mi"))


@pytest.mark.parametrize("config", ["{}", "{drain_seconds: 600}", "{drain-seconds: '7'}"])
def test_the_grace_period_outlasts_the_drain(node, config):
    objects = render(f"config: {config}")
    grace = pod_of(objects["DaemonSet"])["terminationGracePeriodSeconds"]
    assert grace == checked_settings(node, objects)["drain_seconds"] + 10


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("ram: 8GiB", "'ram' not allowed"),
        ("config: {ram: 8}", "/config/ram"),
        ("config: {ram: '1,5GiB'}", "/config/ram"),
        ("config: {drain_seconds: 1m}", "/config/drain_seconds"),
        ("config: {ssd-dir: /mnt}", "use hostPaths.ssd"),
        ("config: {metrics: off}", "use metricsPort"),
        ("config: {tenants: {no: {weight: 2}}}", "put the name in quotes"),
        ("config: {remote: 'valkey://:hunter2@cache'}", "holds a password"),
        ('config: {tenants: {"a\\x85": {weight: 2}}}', "control character"),
        ("image: {tag: 1.10}", "/image/tag.*want string"),
        ("hostPaths: {ssd: /mnt/kvtier}", "/hostPaths/ssd.*want array"),
        ("hostPaths: {ssd: [mnt]}", "/hostPaths/ssd/0"),
        ("hostPaths: {state: /}", "/hostPaths/state"),
        ("hostPaths: {state: /run/kvtier/state}", "a directory of its own"),
        ("hostPaths: {ssd: [/mnt/a, /mnt/a/]}", "a directory of its own"),
        ("resources: {limits: {memory: 8Gi}}", "follows from config.ram"),
        ("resources: {limits: {nvidia.com/gpu: 1}}", "leave the devices to the engines"),
        ("user: 0", "/user"),
        ("maxUnavailable: 0", "/maxUnavailable"),
        ("nodeSelector: {gpu: true}", "/nodeSelector/gpu.*want string"),
        ("vllm: {connector: {tenant: 007}}", "/vllm/connector/tenant.*want string"),
        ("vllm: {image: ''}", "vllm.image is empty"),
    ],
)
def test_a_wrong_value_is_refused_by_name(values, message):
    with pytest.raises(Refused, match=message) as refusal:
        render(values)
    assert "hunter2" not in str(refusal.value)
