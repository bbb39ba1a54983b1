"""KV of other weights is never served, to the engine that was updated or to its siblings."""

import gc
import itertools
from unittest import mock

import pytest
import torch
from ranks import RanksInProcess
from rig import prompt
from vllm.config import WeightTransferConfig
from vllm.v1.engine.core import EngineCore, EngineCoreProc
from vllm.v1.executor import UniProcExecutor
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from kvtier import Namespace
from kvtier.vllm.engine_watch import is_model_exposed

PROMPT, OTHER = prompt(300), prompt(300, seed=1)
COLD, HIT = 300, 300 - 256


def behind_vllms_back(engine):
    engine.ranks[-1].reload_weights("v2")


def during_sleep(engine):
    engine.core.sleep(level=2, reset_connector=False)
    engine.core.wake_up()
    behind_vllms_back(engine)


def before_a_reset(engine):
    behind_vllms_back(engine)
    engine.core.reset_prefix_cache()


ROUTES = {
    "reload_weights": lambda engine: engine.core.collective_rpc("reload_weights", args=("v2",)),
    "a function": lambda engine: engine.core.collective_rpc(lambda w: w.reload_weights("v2")),
    "the executor": lambda engine: engine.core.model_executor.collective_rpc(
        method="reload_weights", args=("v2",)
    ),
    "a hook": lambda engine: engine.core.collective_rpc(
        lambda worker: worker.get_model().register_forward_hook(print)
    ),
    "a patched forward": lambda engine: engine.core.collective_rpc(
        lambda worker: setattr(worker.get_model(), "forward", print)
    ),
    "a computed buffer": lambda engine: engine.core.collective_rpc(
        lambda worker: worker.get_model().register_buffer("table", torch.ones(4), persistent=False)
    ),
    "a KV scale": lambda engine: engine.core.collective_rpc(
        lambda worker: setattr(worker.get_model(), "_k_scale_float", 2.0)
    ),
    "sleep": during_sleep,
    "one worker's own code": before_a_reset,
}


@pytest.mark.parametrize("route", ROUTES)
def test_nothing_crosses_an_unannounced_update(start_engine, route):
    def start():
        return start_engine(enable_prefix_caching=False, tensor_parallel_size=2)

    engine = start()
    engine.run(PROMPT)
    ROUTES[route](engine)
    engine.weights = "v2"
    assert [engine.run(PROMPT), engine.run(OTHER), engine.run(OTHER)] == [COLD, COLD, HIT]
    sibling = start()
    assert [sibling.run(PROMPT), sibling.run(OTHER)] == [HIT, COLD]


def test_a_model_that_the_program_can_reach_is_checked_without_any_sign(start_engine):
    engine = start_engine(enable_prefix_caching=False, executor=RanksInProcess)
    assert [engine.run(PROMPT), engine.run(PROMPT)] == [COLD, HIT]
    behind_vllms_back(engine)
    engine.weights = "v2"
    assert [engine.run(PROMPT), engine.run(PROMPT)] == [COLD, HIT]


def test_only_a_model_in_the_programs_own_process_counts_as_reachable():
    pairs = itertools.product([EngineCore, EngineCoreProc], [UniProcExecutor, MultiprocExecutor])
    exposed = [is_model_exposed(*map(object.__new__, pair)) for pair in pairs]
    assert exposed == [True, False, False, False]


def test_serving_never_reads_the_weights_and_a_call_reads_them_once(start_engine):
    engine = start_engine()
    with mock.patch.object(engine.ranks[0], "get_model", wraps=engine.ranks[0].get_model) as read:
        engine.run(PROMPT, new_tokens=30)
        assert read.call_count == 0
        for _ in range(3):
            engine.update_weights("v2")
        engine.run(OTHER, new_tokens=30)
        assert read.call_count == 1


def test_siblings_with_the_same_update_share_and_the_first_weights_hit_again(start_engine):
    first, second = (start_engine(enable_prefix_caching=False) for _ in range(2))
    first.run(PROMPT)
    for engine in (first, second):
        engine.update_weights("v2")
    assert [first.run(OTHER), second.run(OTHER)] == [COLD, HIT]
    second.update_weights("v1")
    assert [second.run(PROMPT), second.run(OTHER)] == [HIT, COLD]


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize("connector", [False, True])
@pytest.mark.parametrize("reset_first", [False, True])
def test_a_reset_with_any_arguments_parts_old_and_new(
    start_engine, running, connector, reset_first
):
    engine = start_engine()
    engine.run(PROMPT)
    if not reset_first:
        engine.update_weights("v2")
    assert engine.core.reset_prefix_cache(running, connector)
    if reset_first:
        engine.update_weights("v2")
    assert [engine.run(PROMPT[:150]), engine.run(PROMPT), engine.run(OTHER)] == [150, 156, COLD]
    assert engine.core.reset_prefix_cache()
    assert engine.run(PROMPT) == HIT
    assert [start_engine().run(PROMPT), start_engine().run(OTHER)] == [HIT, COLD]


def test_only_a_reset_of_the_connector_ends_sharing_of_unchanged_weights(start_engine):
    engine = start_engine()
    engine.run(PROMPT)
    assert engine.core.reset_prefix_cache()
    assert engine.run(PROMPT) == HIT
    assert engine.core.reset_prefix_cache(reset_connector=True)
    assert [engine.run(PROMPT), engine.run(OTHER)] == [COLD, COLD]
    assert start_engine().run(OTHER) == COLD


@pytest.mark.parametrize("running", [False, True])
def test_a_stalled_save_does_not_make_a_reset_fail(start_engine, daemon, running):
    """A program that ignored the failure would go on to use vLLM's own KV of the old weights."""
    engine = start_engine(max_num_batched_tokens=64)
    request = engine.submit(PROMPT)
    engine.run_until(lambda: request.num_computed_tokens)
    daemon.freeze()
    engine.run_until(request.is_finished)
    assert engine.blocks_in_use()
    engine.update_weights("v2")
    assert engine.core.reset_prefix_cache(running)
    daemon.thaw()
    assert engine.run(PROMPT) == COLD
    assert start_engine().run(PROMPT) in (COLD, COLD - 64)


def test_a_request_that_runs_across_an_update_saves_nothing_more(start_engine):
    engine, sibling = start_engine(max_num_batched_tokens=64), start_engine()
    request = engine.submit(PROMPT)
    engine.run_until(lambda: request.num_computed_tokens)
    for each in (engine, sibling):
        each.update_weights("v2")
    engine.drain()
    assert sibling.run(PROMPT) == COLD
    assert start_engine().run(PROMPT) == COLD - 64


def test_old_kv_in_vllms_own_cache_is_not_saved_for_the_new_weights(start_engine, log):
    engine, sibling = start_engine(), start_engine()
    engine.run(PROMPT[:150])
    for each in (engine, sibling):
        each.update_weights("v2")
    engine.weights = "v1"  # Without a reset, vLLM itself builds on the old KV.
    assert engine.run(PROMPT) == COLD - 144
    assert "call reset_prefix_cache" in log.text
    assert sibling.run(PROMPT) == COLD
    assert start_engine().run(PROMPT) == COLD - 128


def test_weights_that_cannot_be_read_stop_the_sharing_and_not_the_engine(start_engine, log):
    engine = start_engine()
    engine.run(PROMPT)
    engine.ranks[0].model.weight = torch.nn.Parameter(torch.eye(4).to_sparse())
    engine.core.reset_prefix_cache()
    assert [engine.run(PROMPT), engine.run(OTHER)] == [COLD, COLD]
    assert "the weights cannot be read" in log.text
    assert start_engine().run(OTHER) == COLD


def test_weights_that_the_cpu_build_has_packed_count_as_unreadable(start_engine, log):
    engine = start_engine()
    model = engine.ranks[0].model
    model.weight, model.cpu_linear = torch.nn.Parameter(torch.empty(0)), print
    engine.core.reset_prefix_cache()
    engine.run(PROMPT)
    engine.core.reset_prefix_cache()
    assert engine.run(PROMPT) == COLD
    assert "packed" in log.text


def test_an_engine_with_weight_transfer_shares_until_its_first_update(start_engine):
    def allow_transfer(config):
        config.weight_transfer_config = WeightTransferConfig()

    start_engine().run(PROMPT)
    assert start_engine(alter_config=allow_transfer).run(PROMPT) == HIT


def test_a_training_run_leaves_no_namespaces_behind(start_engine):
    def namespaces():
        gc.collect()
        return sum(type(each) is Namespace for each in gc.get_objects())

    engine, before = start_engine(enable_prefix_caching=False), namespaces()
    for step in range(40):
        engine.update_weights(f"step {step}")
        assert [engine.run(PROMPT[:65]), engine.run(PROMPT[:65])] == [65, 1]
    assert namespaces() - before < 10
