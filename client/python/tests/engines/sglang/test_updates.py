"""Pages of other weights, or of other media, are never served."""

import contextlib
import gc
import inspect
from unittest import mock

import msgspec
import pytest
import torch
from hicache_rig import prompt
from sglang.srt.managers import io_struct, scheduler

from kvtier import Namespace
from kvtier.sglang.server_watch import server_watch

PROMPT, LATER = prompt(10), prompt(10, seed=1)
UPDATES = [
    ("BeginWeightUpdate", {}),
    ("EndWeightUpdate", {}),
    ("UpdateWeightFromDisk", {}),
    ("UpdateWeightsFromDistributed", {}),
    ("UpdateWeightsFromIPC", {}),
    ("UpdateWeightsFromTensor", {}),
    ("UpdateWeightVersion", {}),
    ("CheckWeights", {"action": "reset_tensors"}),
    ("ResumeMemoryOccupation", {"tags": None}),
    ("ResumeMemoryOccupation", {"tags": ["weights"]}),
    ("Rpc", {"method": "anything"}),
]
HARMLESS = [
    ("CheckWeights", {"action": "checksum"}),
    ("GetWeightsByName", {}),
    ("InitWeightsUpdateGroup", {}),
    ("ResumeMemoryOccupation", {"tags": ["kv_cache"]}),
    ("Rpc", {"method": "save_sharded_model"}),
]


def send(name="UpdateWeightsFromTensor", fields=None, handler=lambda: None):
    """One of SGLang's own requests, through the scheduler's own dispatcher."""
    kind = getattr(io_struct, f"{name}ReqInput")
    required = {field.name: None for field in msgspec.structs.fields(kind) if field.required}
    dispatch = scheduler.TypeBasedDispatcher([(kind, lambda _: handler())])
    return dispatch(kind(**required | (fields or {})))


def run_batch():
    """There is no scheduler, so it ends as soon as it has begun."""
    with contextlib.suppress(AttributeError):
        scheduler.Scheduler.run_batch(None, None)


@pytest.mark.parametrize(("name", "fields"), UPDATES)
def test_nothing_crosses_an_update_that_does_not_flush(start_server, name, fields, log):
    server = start_server()
    run_batch()
    server.write(PROMPT)
    send(name, fields)
    assert (server.write(LATER), server.prefetch(PROMPT)) == (0, 0)
    assert "idle until SGLang's cache is flushed" in log.text
    assert server.controller.clear_storage_backend()
    assert server.write(LATER) == 0
    server.controller.reset()
    assert (server.prefetch(PROMPT), server.write(LATER), server.prefetch(LATER)) == (0, 10, 10)
    sibling = start_server()
    assert (sibling.prefetch(PROMPT), sibling.prefetch(LATER)) == (10, 0)


@pytest.mark.parametrize("flushes", ["before", "within"])
def test_each_update_with_a_flush_starts_afresh(start_server, flushes):
    server = start_server()
    for _ in range(3):
        run_batch()
        assert (server.prefetch(PROMPT), server.write(PROMPT)) == (0, 10)
        assert server.prefetch(PROMPT) == 10
        if flushes == "before":
            server.controller.reset()
            send()
        else:
            send(handler=server.controller.reset)


def test_flushes_and_requests_that_only_read_keep_the_sharing(start_server):
    server = start_server()
    server.write(PROMPT)
    for name, fields in HARMLESS:
        send(name, fields)
        server.controller.reset()
        assert server.prefetch(PROMPT) == 10, name


def test_a_backend_attached_to_a_running_server_shares_only_named_weights(
    start_server, model_dir, log
):
    def attach_late(settings):
        server = start_server(settings=settings)
        server.write(PROMPT)
        config = server.controller.storage_config
        server.controller.detach_storage_backend()
        with mock.patch("kvtier.sglang.server_watch.wrap"):
            watch = send("FlushCache", handler=inspect.unwrap(server_watch))
        with mock.patch("kvtier.sglang.backend.server_watch", return_value=watch):
            arguments = "dynamic", 256, str(model_dir), config.extra_config
            server.controller.attach_storage_backend(*arguments)
        return server.prefetch(PROMPT)

    with mock.patch("kvtier._engines.checkpoint.process_start_ns", return_value=2**63):
        assert [attach_late({"weights": "v1"}), attach_late({"weights": ""})] == [10, 0]
    assert "updated before the backend was attached" in log.text


def test_a_training_run_leaves_no_namespaces_behind(start_server):
    def namespaces():
        gc.collect()
        return sum(type(each) is Namespace for each in gc.get_objects())

    server, before = start_server(), namespaces()
    for _ in range(40):
        send()
        assert server.write(prompt(1)) == 1
    assert namespaces() - before < 10


def test_a_callers_media_hash_does_not_stand_for_the_content(start_server):
    media = inspect.getmodule(scheduler.MultimodalInputs)

    def placeholders(pixels):
        """They are the media's tokens in the keys."""
        item = media.MultimodalDataItem(
            modality=media.Modality.IMAGE, feature=torch.tensor(pixels), offsets=[(1, 4)]
        )
        item.set_hash(0x1234)  # As the server does for `mm_hashes`.
        padded = media.MultimodalProcessorOutput.build_padded_input_ids([7] * 6, [item])
        output = media.MultimodalProcessorOutput(mm_items=[item], padded_input_ids=padded)
        inputs = scheduler.MultimodalInputs.from_processor_output(output)
        assert list(inputs.padded_input_ids) == [7, *item.padding_sequence(4), 7]
        return item.padding_sequence(4)

    start_server()
    assert placeholders([1.0, 2.0]) == placeholders([1.0, 2.0]) != placeholders([2.0, 1.0])
