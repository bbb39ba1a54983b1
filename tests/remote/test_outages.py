"""A slow or dead store costs a miss a short wait, and a hit none.

The waits here are seconds, so that a busy machine cannot blur the line between waiting and not.
"""

import json
import time
import urllib.request

import pytest
from nodes import chain
from stores import eventually


def timed(node, keys, timeout=30):
    start = time.monotonic()
    with node.client.acquire(node.space, keys, timeout=timeout) as lease:
        assert lease.error is None
        return lease.length, time.monotonic() - start


def verdicts(node):
    findings = json.loads(node.run("check", "--json").stdout)["findings"]
    return {finding["criterion"]: finding["verdict"] for finding in findings}


def test_a_frozen_store_costs_one_miss_the_wait_and_is_then_bypassed(store, start_node):
    node, other = (start_node(store, remote_wait_ms=1500) for _ in range(2))
    keys = chain(8)
    node.share(keys[:4])
    other.share(keys[:4])
    store.freeze()
    length, seconds = timed(other, keys[:4])
    assert length == 4 and seconds < 0.15
    length, seconds = timed(other, keys)  # A tenth of the wait, since the silence is new.
    assert length == 4 and seconds < 0.5
    length, seconds = timed(other, keys)
    assert length == 4 and seconds < 0.15
    assert 1.4 < timed(node, chain(8, "first miss"))[1] < 2
    assert sum(timed(node, chain(8, f"miss {n}"))[1] for n in range(10)) < 0.5
    assert node.remote()["lookup_bypassed"] == 10
    eventually(lambda: "not answered" in node.remote()["bypass_reason"])
    assert node.store(chain(2, "meanwhile")).error is None

    store.thaw()
    other.await_store()
    node.await_idle()
    assert other.restore(chain(2, "meanwhile")) == 2


def test_a_lookup_is_answered_before_its_own_deadline(store, start_node):
    node = start_node(store)
    store.freeze()
    assert timed(node, chain(8), timeout=1)[1] < 0.9


def test_a_slow_store_is_not_waited_for_and_serves_the_next_lookup(store, start_node, start_proxy):
    proxy = start_proxy(store.port)
    one, far = start_node(store), start_node(store, proxy.port, remote_wait_ms=300)
    one.share(chain(3))
    proxy.delay = 0.6
    length, seconds = timed(far, chain(3))
    assert length == 0 and seconds < 0.55
    far.await_idle()
    assert far.restore(chain(3)) == 3
    for name in "abc":
        timed(far, chain(3, name))
        far.await_idle()
    assert timed(far, chain(3, "known to be slow"))[1] < 0.15


@pytest.mark.quick
def test_status_check_and_metrics_show_the_transfers_and_an_outage(store, start_node):
    one, other = start_node(store), start_node(store, metrics="127.0.0.1:0")
    assert verdicts(one)["remote_write_p95"] == verdicts(one)["remote_read_p95"] == "no data"
    one.share(chain(30))
    assert other.restore(chain(30)) == 30
    assert verdicts(one)["remote_write_p95"] == verdicts(other)["remote_read_p95"] == "pass"
    assert f"Shared store: {store.address()}" in other.run("status").stdout

    def page(path):
        address = other.daemon.command("status")["metrics_address"]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return direct.open(f"http://{address}/{path}").read().decode()

    assert f'kvtier_remote_io_bytes_total{{op="read"}} {30 * 8192}' in page("metrics")
    assert "kvtier_remote_in_use 1" in page("metrics")
    store.kill()
    assert [other.restore(chain(2, name)) for name in "abc"] == [0] * 3
    assert other.restore(chain(30)) == 30
    assert verdicts(other)["remote_read_p95"] == "fail"
    assert "kvtier_remote_in_use 0" in page("metrics")
    assert page("healthz").startswith("degraded: the shared store is bypassed")
    store.start()
    other.await_store()
    assert page("healthz") == "ok\n"


def test_a_full_store_that_evicts_nothing_still_serves(start_store, start_node):
    store = start_store("valkey")
    one, other = start_node(store), start_node(store)
    one.share(chain(3))
    store.ask("CONFIG", "SET", "maxmemory", "1")
    one.share(chain(3, "too much"))
    assert "set its maxmemory-policy" in one.run("status").stdout
    assert other.restore(chain(3)) == 3


def test_a_stop_does_not_wait_for_a_frozen_store(store, start_node):
    node = start_node(store, size=1 << 20)
    store.freeze()
    assert node.store(chain(30)).error is None
    timed(node, chain(3, "miss"), timeout=0.2)
    node.daemon._process.terminate()
    assert node.daemon._process.wait(8) == 0
