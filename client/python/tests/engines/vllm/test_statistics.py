"""What the daemon and vLLM's own metrics say of the connector's work."""

import prometheus_client
import pytest
import torch
from engine_logs import logged_text
from layers import full
from rig import prompt
from support import counted_tokens, english, eventually
from tenants import bound_to_another_user
from test_contaminated_blocks import beside_a_sibling
from test_identity import write_adapter
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging, KVConnectorProm

PROMPT = prompt(300)


def test_the_hit_rate_is_of_whole_prompts(start_engine, daemon, tmp_path):
    """Among them are two that are too short, and one whose last segment vLLM must compute."""
    text, other = (list(english(topic).encode()) for topic in ("assignment", "formatstrings"))
    prompts = [text[:300], text[:20], text[:64], text[:256], text[:150] + other[:99], other[:70]]
    lora = write_adapter(tmp_path / "adapter")
    engine = start_engine(enable_prefix_caching=False)
    computed = sum(map(engine.run, prompts)) + engine.run(text[:30], lora_request=lora)
    whole = sum(map(len, prompts)) + 30
    assert whole - computed == 192 + 128
    eventually(lambda: counted_tokens(daemon) == (whole - computed, whole))


def test_what_vllm_has_itself_is_not_counted(start_engine, daemon):
    engine = start_engine()
    computed = [engine.run(each) for each in (PROMPT, PROMPT, PROMPT[:40])]
    assert computed == [300, 12, 8]
    eventually(lambda: counted_tokens(daemon) == (0, sum(computed)))


def test_a_lookup_of_what_vllm_has_itself_is_no_hit(start_engine):
    engine = start_engine()
    assert [engine.run(PROMPT), engine.run(PROMPT)] == [300, 12]
    results = [key for data in engine.stats for key in data if key.startswith("lookups.")]
    assert results == ["lookups.never_seen", "lookups.not_needed"]


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("key_dtype", {"layers": [full(dtype=torch.float16)] * 4}),
        ("tensor_parallel", {"tensor_parallel_size": 2}),
        ("pipeline_parallel", {"pipeline_parallel_size": 2}),
        ("engine_format", {}),
    ],
)
def test_drift_is_named_once(start_engine, log, monkeypatch, field, change):
    first = start_engine()
    first.run(PROMPT)
    first.run(prompt(300, seed=1))
    if not change:
        monkeypatch.setattr("vllm.__version__", "0.99.0")
    engine = start_engine(**change)
    assert [engine.run(PROMPT), engine.run(prompt(300, seed=1))] == [300, 300]
    (warning,) = (line for line in log.text.splitlines() if "differs in" in line)
    assert repr(field) in warning


def test_a_forbidden_tenant_costs_a_prefill_and_one_warning(start_engine, daemon, log):
    with bound_to_another_user(daemon, "team-b"), logged_text("kvtier") as client_log:
        engine = start_engine({"tenant": "team-b"}, enable_prefix_caching=False)
        assert [engine.run(PROMPT) for _ in range(3)] == [300] * 3
        assert engine.run(prompt(20), new_tokens=100) == 119
    (warning,) = (line for line in (client_log.text + log.text).splitlines() if "WARNING" in line)
    assert "may not use its tenant" in warning


@pytest.mark.parametrize("nest", [lambda connector: connector, beside_a_sibling])
def test_vllms_loggers_show_the_statistics(start_engine, nest):
    engine = start_engine(enable_prefix_caching=False, tensor_parallel_size=2, nest=nest)
    assert [engine.run(PROMPT), engine.run(PROMPT)] == [300, 44]
    logger, lines = KVConnectorLogging(engine.config.kv_transfer_config), []
    registry = prometheus_client.CollectorRegistry()

    class Prom(KVConnectorProm):
        def _counter_cls(self, **options):
            return prometheus_client.Counter(**options, registry=registry)

        def _histogram_cls(self, **options):
            return prometheus_client.Histogram(**options, registry=registry)

    prom = Prom(engine.config, ["engine"], {0: ["0"]})
    for data in engine.stats:
        logger.observe(data)
        prom.observe(data, 0)

    def value(name, **labels):
        return registry.get_sample_value(f"vllm:kvtier_{name}", {"engine": "0", **labels})

    assert [value("lookups_total", result=each) for each in ("never_seen", "hit")] == [1, 1]
    assert value("hit_tokens_total", tier="ram") == 256
    assert value("loads_total", result="complete") == 2
    assert value("saved_segments_total", outcome="stored") == 2 * 4
    assert value("seconds_count", action="load") == 2 and value("seconds_sum", action="save") > 0
    logger.log(lambda template, text: lines.append(text))
    assert "kvtier_hit_tokens_ram" in lines[0] and "kvtier_mean_load_ms" in lines[0]
