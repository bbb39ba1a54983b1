"""Blocks that vLLM disowns after their step are not saved: fault tolerance and MultiConnector."""

import functools
from unittest import mock

import pytest
from rig import prompt
from test_media import CAT, run
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.v1.fault_tolerance.engine_core_sentinel import EngineCoreSentinel as Sentinel

from kvtier.vllm.held_saves import VLLM_KEEPS_FAILED_BLOCKS

PROMPT = prompt(300)
COLD, HIT = 300, 300 - 256


class Sibling(KVConnectorBase_V1, SupportsHMA):
    """Another connector, which does nothing."""

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def ignore(self, *_, **__):
        pass

    update_state_after_alloc = start_load_kv = wait_for_layer_load = ignore
    save_kv_layer = wait_for_save = ignore


def beside_a_sibling(connector, outer="recompute", inner="fail"):
    sibling = {"kv_connector": "Sibling", "kv_connector_module_path": __name__}
    children = [{**sibling, "kv_role": "kv_both"}, {**connector, "kv_load_failure_policy": inner}]
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": outer,
        "kv_connector_extra_config": {"connectors": children},
    }


def tolerate_faults(config):
    config.parallel_config.enable_fault_tolerance = True


def spoil_next_forward_pass(rank):
    def forward(work):
        del rank.forward
        rank.forward(work)
        _, start, end, (table,) = work[0]
        for name in rank.layers:
            rank.pages(name)[table[start // 16 : end // 16]] = 0xFF

    rank.forward = forward


def test_under_multiconnector_the_outer_failure_policy_counts(start_engine):
    failing = functools.partial(beside_a_sibling, outer="fail", inner="recompute")
    with pytest.raises(ValueError, match=r"policy is 'fail'.* beside .*MultiConnector"):
        start_engine(nest=failing)
    engines = [start_engine(nest=beside_a_sibling) for _ in range(2)]
    assert engines[0].scheduler.recompute_kv_load_failures
    assert [engine.run(PROMPT) for engine in engines] == [COLD, HIT]


def fail_second_step(engine, request, has_run=True):
    """The step never reaches the scheduler again. vLLM's own handler deals with the fault."""
    engine.run_until(lambda: request.num_computed_tokens)
    step = engine.scheduler.schedule()
    if has_run:
        spoil_next_forward_pass(engine.ranks[0])
        engine.core.model_executor.execute_model(step)
    engine.core._send_abort_outputs = lambda requests: None
    sentinel = mock.MagicMock(engine=engine.core, parallel_config=engine.config.parallel_config)
    sentinel._clear_contaminated_blocks = lambda: Sentinel._clear_contaminated_blocks(sentinel)
    Sentinel.on_fault(sentinel, RuntimeError("a peer has gone"))


@pytest.mark.parametrize(("has_run", "stored"), [(True, 64), (False, 0)])
def test_the_blocks_of_a_failed_step_are_not_saved(start_engine, has_run, stored):
    engine = start_engine(alter_config=tolerate_faults, max_num_batched_tokens=64)
    request = engine.submit(PROMPT)
    fail_second_step(engine, request, has_run)
    engine.core.abort_requests([request.request_id])
    engine.drain()
    assert start_engine().run(PROMPT) == COLD - stored


def test_nor_are_they_saved_by_the_next_request_with_that_prompt(start_engine):
    engine = start_engine(alter_config=tolerate_faults, max_num_batched_tokens=64)
    request = engine.submit(PROMPT)
    fail_second_step(engine, request)
    engine.core.abort_requests([request.request_id])
    if VLLM_KEEPS_FAILED_BLOCKS:
        engine.ranks[0].forward = lambda work: None  # The model would object to what it reads.
    engine.run(PROMPT)
    assert start_engine().run(PROMPT) == (COLD - 64 if VLLM_KEEPS_FAILED_BLOCKS else HIT)


def test_blocks_computed_on_another_connectors_failed_load_are_not_saved(start_engine):
    engine = start_engine(nest=beside_a_sibling, max_num_batched_tokens=64)
    request = engine.submit(PROMPT)
    engine.run_until(lambda: request.num_computed_tokens)
    spoil_next_forward_pass(engine.ranks[0])
    last_block = engine.scheduler.kv_cache_manager.get_block_ids(request.request_id)[0][-1]
    sibling = engine.ranks[0].connector._connectors[0]
    with mock.patch.object(sibling, "get_block_ids_with_load_errors", return_value={last_block}):
        engine.step()
    engine.drain()
    assert engine.evaluated(request) > COLD
    assert start_engine().run(PROMPT) == HIT


def with_garbage_from_a_sibling(start_engine):
    engine = start_engine(nest=beside_a_sibling)
    sibling = engine.scheduler.connector._connectors[0]
    sibling.get_num_new_matched_tokens = lambda *_: (128, False)
    engine.ranks[0].forward = lambda work: None
    return engine


def test_another_connectors_kv_is_not_saved_once_the_weights_have_been_others(start_engine):
    engine = with_garbage_from_a_sibling(start_engine)
    engine.update_weights("v2")
    engine.run(prompt(300, seed=1))
    engine.update_weights("v1")
    engine.core.reset_prefix_cache()
    engine.run(PROMPT)
    assert start_engine().run(PROMPT) == COLD


def test_another_connectors_kv_is_not_saved_for_the_content_of_media(start_engine):
    engine = with_garbage_from_a_sibling(start_engine)
    run(engine, "uuid:1", CAT)
    engine.scheduler.connector._connectors[0].get_num_new_matched_tokens = lambda *_: (0, False)
    run(engine, "uuid:1", CAT)  # From vLLM's own cache, which now has that KV.
    assert run(start_engine(), "uuid:1", CAT) == COLD


def test_overlapped_steps_lose_no_held_save(start_engine):
    engine = start_engine(alter_config=tolerate_faults, overlap=True, max_num_batched_tokens=50)
    assert engine.run(PROMPT) == COLD
    assert start_engine().run(PROMPT) == HIT
