"""Media count by their content, whatever id an API caller has given them."""

import pytest
import torch
from vllm import EngineArgs
from vllm.config import KVTransferConfig, MultiModalConfig
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    PlaceholderRange,
)

COLD, UP_TO_MEDIA, HIT = 300, 300 - 64, 300 - 256
CAT, DOG = torch.tensor([1, 2]), torch.tensor([2, 1])


def image_of(identifier, pixels, offset=70, field="pixel_values"):
    data = MultiModalKwargsItem({field: MultiModalFieldElem(pixels, MultiModalBatchedField())})
    return MultiModalFeatureSpec(
        None if pixels is None else data, "image", identifier, PlaceholderRange(offset, 10)
    )


def run(engine, *image, **options):
    return engine.run([7] * 300, mm_features=[image_of(*image, **options)])


def test_media_count_by_their_content_and_their_offset(start_engine):
    """vLLM also gives the tag "content" to a caller's id that comes with processor options."""
    images = [(CAT, 70), (CAT, 70), (DOG, 70), (DOG, 70), (CAT, 71)]
    runs = [run(start_engine(), "content:1", *image) for image in images]
    assert runs == [COLD, HIT, UP_TO_MEDIA, HIT, UP_TO_MEDIA]


def test_an_id_that_comes_with_a_second_content_is_not_saved(start_engine, log):
    """vLLM's encoder cache goes by the id, so it may compute the dog's KV from the cat."""
    engine = start_engine(enable_prefix_caching=False)
    run(engine, "uuid:1", CAT)
    run(engine, "uuid:1", DOG)
    assert "its id has come with other content" in log.text
    assert [run(start_engine(), "uuid:1", each) for each in (DOG, CAT)] == [UP_TO_MEDIA, HIT]


@pytest.mark.parametrize("hidden", [{"pixels": None}, {"pixels": CAT, "field": "address"}])
def test_only_the_text_before_media_of_unknown_content_is_cached(start_engine, hidden):
    assert [run(start_engine(), "uuid:1", **hidden) for _ in range(2)] == [COLD, UP_TO_MEDIA]


def test_media_wait_for_a_reset_of_the_encoder_cache_after_an_update(start_engine, log):
    engine = start_engine(enable_prefix_caching=False)
    run(engine, "uuid:1", CAT)
    engine.update_weights("v2")
    assert [run(engine, "uuid:1", CAT) for _ in range(2)] == [COLD, UP_TO_MEDIA]
    assert "call reset_encoder_cache" in log.text
    engine.core.reset_encoder_cache()
    assert [run(engine, "uuid:1", CAT) for _ in range(2)] == [UP_TO_MEDIA, HIT]


KVTIER = {
    "kv_connector": "KvtierConnector",
    "kv_connector_module_path": "kvtier.vllm",
    "kv_role": "kv_both",
}


def beside(role):
    children = [KVTIER, {"kv_connector": "ExampleConnector", "kv_role": role}]
    extra = {"connectors": children}
    return {"kv_connector": "MultiConnector", "kv_role": role, "kv_connector_extra_config": extra}


@pytest.mark.parametrize(
    ("connector", "accepts"),
    [(KVTIER, False), (beside("kv_producer"), False), (beside("kv_consumer"), True)],
)
def test_kvtier_does_not_open_the_api_to_raw_embeddings(model_dir, connector, accepts):
    arguments = EngineArgs(
        str(model_dir), skip_tokenizer_init=True, kv_transfer_config=KVTransferConfig(**connector)
    )
    config = arguments.create_engine_config()
    media = config.model_config.multimodal_config = MultiModalConfig()
    config._resolve_mm_embedding_inputs()
    assert (media.enable_mm_embeds, media.allow_missing_mm_embeddings) == (accepts, accepts)
    assert config.kv_transfer_config is not None
