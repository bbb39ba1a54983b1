"""What the daemon and the usage say of hits and misses."""

import llama_cpp
from llama_rig import STEP, prompt_of
from support import counted_tokens, eventually

from kvtier import MissReason


def test_the_hit_rate_is_of_whole_prompts(attached, daemon):
    """The daemon counts a segment whole, of which llama.cpp may compute the end again."""
    llm, cache = attached()
    lengths, restored = (1000, 20, 64, 1000, 700), []
    for length in lengths:
        llm.reset()
        llm.eval(prompt_of(length))
        cache.flush()
        restored.append(cache.usage.restored_tokens)
    assert restored == [0, 0, 0, 928, 624]
    delivered = sum(-(-tokens // STEP) * STEP for tokens in restored)
    eventually(lambda: counted_tokens(daemon) == (delivered, sum(lengths)))


def test_drift_is_named_once(serve, attached, caplog):
    prompts = [prompt_of(300), prompt_of(300, seed=1)]
    assert [serve(each)[1].miss.reason for each in prompts] == [MissReason.NEVER_SEEN] * 2
    llm, cache = attached(type_k=llama_cpp.GGML_TYPE_Q8_0)
    for each in prompts:
        llm.reset()
        llm.eval(each)
        miss = cache.usage.miss
        assert miss.reason == MissReason.OTHER_NAMESPACE and "key_dtype" in miss.differing_fields
    assert caplog.text.count("'key_dtype'") == 1
