"""TLS and credentials work, and secrets, keys and tenants' names go nowhere."""

import os
import re
import subprocess

import pytest
from nodes import BIN_DIR, chain
from stores import Garage, eventually, free_port, make_certificate

KEYS = chain(3)
PASSWORD = "hunter2 with a space"


def shown(node):
    return node.daemon.log.read_text() + node.run("status").stdout + str(node.remote())


@pytest.mark.parametrize("kind", ["redis", "valkey"])
def test_valkey_with_tls_a_client_certificate_a_user_and_a_database(
    kind, start_store, start_node, tmp_path
):
    ours, key = make_certificate(tmp_path, "ours")
    port = free_port()
    tls = ["--tls-port", str(port), "--tls-cert-file", ours, "--tls-key-file", key]
    store = start_store(kind, *tls, "--tls-ca-cert-file", ours, password="the default user's")
    commands = "get getrange setex expire unlink scan multi exec hgetall hset hdel select"
    rights = ["on", f">{PASSWORD}", "~fleet/*", *(f"+{name}" for name in commands.split())]
    store.ask("ACL", "SETUSER", "cache", *rights)
    address = f"valkeys://127.0.0.1:{port}/3?user=cache&prefix=fleet&cert={ours}&key={key}"

    def start(query, password=PASSWORD):
        env = {"VALKEYCLI_AUTH": "", "REDISCLI_AUTH": password + "\n"}
        return start_node(store, remote=address + query, env=env, size=3 << 20)

    one, other = start(f"&cacert={ours}"), start(f"&cacert={ours}")
    one.share(KEYS)
    assert other.restore(KEYS) == 3
    assert one.run("clear", "--yes", "--tenant", "").returncode == 0
    assert b"db3:keys=1," in store.ask("INFO", "keyspace")
    doubter, stranger = start(""), start(f"&cacert={ours}", "wrong-hunter2")
    assert "certificate" in doubter.remote()["bypass_reason"]
    assert "WRONGPASS" in stranger.remote()["bypass_reason"]
    assert all("hunter2" not in shown(node) for node in (one, other, doubter, stranger))


def test_s3_with_tls_and_a_session_token(start_store, start_node, start_proxy, tmp_path):
    store = start_store("garage")
    certificate = make_certificate(tmp_path, "ours")
    proxy = start_proxy(store.port, certificate)
    env = {
        "AWS_ENDPOINT_URL_S3": f"https://127.0.0.1:{proxy.port}/",
        "AWS_SESSION_TOKEN": "token/for+a=session",
        "https_proxy": f"http://127.0.0.1:{free_port()}",
        "no_proxy": "",
    }
    trusting = env | {"AWS_CA_BUNDLE": str(certificate[0])}
    one, other = (start_node(store, env=trusting, size=3 << 20) for _ in range(2))
    one.share(KEYS)
    assert other.restore(KEYS) == 3
    assert b"x-amz-security-token: token/for+a=session" in proxy.sent
    doubter = start_node(store, env=env)
    assert "certificate" in doubter.remote()["bypass_reason"]
    for secret in Garage.SECRET, Garage.KEY_ID, "for+a=session":
        assert all(secret not in shown(node) for node in (one, other, doubter))


def test_a_credentials_file_is_read_again_when_it_changes(start_store, start_node, tmp_path):
    store, file = start_store("garage"), tmp_path / "credentials"
    text = "[default]\naws_access_key_id=x\naws_secret_access_key=y\n\n[cache]\r\n"
    text += f"aws_access_key_id = {Garage.KEY_ID}\r\naws_secret_access_key = "
    file.write_text(text + "expired")
    env = {"AWS_ACCESS_KEY_ID": "", "AWS_SHARED_CREDENTIALS_FILE": str(file)}
    node = start_node(store, env=env | {"AWS_PROFILE": "cache"})
    assert "403" in node.remote()["bypass_reason"]
    assert Garage.KEY_ID not in shown(node)
    file.write_text(text + Garage.SECRET)
    node.await_store()


def test_a_wrong_bucket_region_or_port_is_named(start_store, start_node):
    garage, valkey = start_store("garage"), start_store("valkey", password=PASSWORD)
    for node, hint in [
        (start_node(garage, remote="s3://missing"), "create the bucket"),
        (start_node(garage, env={"AWS_REGION": "eu-west-1"}), "check AWS_REGION"),
        (start_node(valkey, env={"VALKEYCLI_AUTH": ""}), "set VALKEYCLI_AUTH"),
        (start_node(valkey, garage.port), "check the port"),
    ]:
        assert hint in node.remote()["bypass_reason"]
        assert node.store(KEYS).error is None and node.restore(KEYS) == 3


def test_no_key_tenant_or_model_reaches_the_store_and_no_name_the_log(
    store, start_node, start_proxy
):
    proxy = start_proxy(store.port)
    node = start_node(store, proxy.port, log_level="debug")
    space = node.open(tenant="secret-tenant", model="secret-model")
    node.share(KEYS, space)
    names = store.objects()
    assert len(names) == 3 and names[0].encode() in proxy.sent
    for secret in b"secret-", *KEYS, *(key.hex().encode() for key in KEYS):
        assert secret not in proxy.sent
    store.kill()
    node.store(chain(5), space)
    eventually(lambda: node.remote()["bypass_reason"])
    assert not re.search("[0-9a-f]{16}", shown(node).replace(str(node.daemon.directory), ""))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("address", "env", "message"),
    [
        ("s3://bucket", {"AWS_REGION": "eu-west-1"}, "https://s3.eu-west-1.amazonaws.com"),
        ("s3://bucket", {"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "the server's URL"),
        ("s3://bucket", {"AWS_ENDPOINT_URL": "http://a:hunter2@127.0.0.1:1"}, "credentials"),
        ("s3://bucket", {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, "set AWS_ACCESS_KEY_ID"),
        ("redis://:hunter2@127.0.0.1:1", {}, "VALKEYCLI_AUTH"),
        ("valkey://127.0.0.1:1?password=hunter2", {}, "VALKEYCLI_AUTH"),
        ("valkeys://127.0.0.1:1?cacert=/missing", {}, "cannot read"),
    ],
)
def test_a_start_without_what_the_store_needs_is_refused(address, env, message, tmp_path):
    command = [BIN_DIR / "kvtierd", "--remote", address, "--metrics", "off"]
    command += ["--runtime-dir", tmp_path / "run", "--state-dir", tmp_path / "state"]
    ran = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=20)
    assert ran.returncode == 2 and message in ran.stderr and "hunter2" not in ran.stderr
