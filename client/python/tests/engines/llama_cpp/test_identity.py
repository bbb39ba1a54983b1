"""KV is shared exactly when the files and settings that shape it are equal."""

import os
import shutil
import subprocess
import sys

import llama_cpp
import pytest
from llama_rig import answer, load, prompt_of
from make_gguf import make_random, make_random_lora

import kvtier.llama_cpp

PROMPT = prompt_of(300)
HIT = 224
Q4 = llama_cpp.GGML_TYPE_Q4_0


@pytest.mark.parametrize(
    "options",
    [
        {"flash_attn": True},
        {"type_k": llama_cpp.GGML_TYPE_Q8_0},
        {"type_v": llama_cpp.GGML_TYPE_F32},
        {"rope_freq_base": 5000.0},
        {"rope_freq_scale": 0.5},
        {"rope_scaling_type": llama_cpp.LLAMA_ROPE_SCALING_TYPE_YARN, "yarn_orig_ctx": 128},
        {"kv_overrides": {"llama.attention.layer_norm_rms_epsilon": 0.01}},
        {"settings": {"tenant": "other"}},
        {"settings": {"tokens_per_segment": 32}},
    ],
    ids=str,
)
def test_another_setting_misses_and_then_hits_its_own(serve, model, options):
    serve(PROMPT)
    expected = answer(load(model, **options), PROMPT)
    for restored in (0, HIT):
        result, usage = serve(PROMPT, **options)
        assert result == expected and usage.restored_tokens == restored


def test_an_override_that_only_long_prompts_feel_misses(serve, model_of):
    path, options = model_of("gemma2"), {"kv_overrides": {"gemma2.attention.sliding_window": 64}}
    first, _ = serve(PROMPT, path)
    result, usage = serve(PROMPT, path, **options)
    assert usage.restored_tokens == 0 and result != first


def test_a_context_size_that_selects_other_rope_factors_misses(serve, model_of):
    path, prompt = model_of(long_rope_from=1024), prompt_of(1000)
    options = {"flash_attn": True, "type_k": Q4, "type_v": Q4}  # The hardest for the probe to tell.
    short, _ = serve(prompt, path, n_ctx=1024, **options)
    result, usage = serve(prompt, path, n_ctx=2048, **options)
    assert usage.restored_tokens == 0 and result != short
    assert serve(prompt, path, n_ctx=4096, **options)[1].restored_tokens


def test_a_setting_in_the_environment_that_changes_kv_misses(serve, monkeypatch):
    first, _ = serve(PROMPT, type_k=llama_cpp.GGML_TYPE_Q8_0)
    monkeypatch.setenv("LLAMA_ATTN_ROT_DISABLE", "1")
    result, usage = serve(PROMPT, type_k=llama_cpp.GGML_TYPE_Q8_0)
    assert (usage.restored_tokens, usage.reasons) == (0, []) and result != first


def test_the_same_content_hits_under_another_name_and_context_size(serve, model, tmp_path):
    first, _ = serve(PROMPT)
    result, usage = serve(PROMPT, shutil.copy(model, tmp_path / "copy.gguf"), n_ctx=512)
    assert result == first and usage.restored_tokens == HIT


def change_the_last_weight(path):
    """It is in the last layer's feed-forward or output, so no KV, and no probe of KV, shows it."""
    with open(path, "r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\x00\x38")


def test_every_file_of_a_split_model_counts(serve, tmp_path):
    make_random(tmp_path / "split.gguf", tensors_per_file=8)
    first, *_, last = sorted(tmp_path.glob("split-*"))
    serve(PROMPT, first)
    assert serve(PROMPT, first)[1].restored_tokens == HIT
    change_the_last_weight(last)
    usage = serve(PROMPT, first)[1]
    assert usage.restored_tokens == 0 and usage.published_tokens


def test_a_file_replaced_before_attach_is_refused(daemon, model, model_of, tmp_path):
    path = shutil.copy(model, tmp_path / "model.gguf")
    llm = load(path)
    os.replace(shutil.copy(model_of(seed=1), tmp_path / "new.gguf"), path)
    cache = kvtier.llama_cpp.attach(llm, runtime_dir=str(daemon.runtime_dir))
    assert "may have changed since it was loaded" in cache.unsupported
    assert answer(llm, PROMPT) == answer(load(model), PROMPT)


def test_a_file_replaced_after_attach_keeps_its_old_identity(
    attached, serve, model, model_of, tmp_path
):
    path = shutil.copy(model, tmp_path / "model.gguf")
    llm, cache = attached(path)
    os.replace(shutil.copy(model_of(seed=1), tmp_path / "new.gguf"), path)
    old = answer(llm, PROMPT)
    cache.flush()
    assert serve(PROMPT, path)[1].restored_tokens == 0
    result, usage = serve(PROMPT, model)
    assert result == old and usage.restored_tokens == HIT


def test_a_file_overwritten_during_a_request_ends_the_caching(attached, serve, model, tmp_path):
    path = shutil.copy(model, tmp_path / "model.gguf")
    llm, cache = attached(path)
    answer(llm, PROMPT, after_token=lambda _: change_the_last_weight(path))
    cache.flush()
    assert cache.usage.published_tokens == 0 and "overwritten" in cache.usage.reasons[0]
    serve(PROMPT, model)
    llm.reset()
    answer(llm, PROMPT)
    assert cache.usage.restored_tokens == 0


def test_named_weights_need_no_file(daemon, serve, model, tmp_path):
    serve(PROMPT, settings={"weights": "v1"})
    llm = load(path := shutil.copy(model, tmp_path / "model.gguf"))
    os.remove(path)
    cache = kvtier.llama_cpp.attach(llm, runtime_dir=str(daemon.runtime_dir), weights="v1")
    answer(llm, PROMPT)
    assert cache.usage.restored_tokens == HIT
    assert serve(PROMPT, settings={"weights": "v2"})[1].restored_tokens == 0


def test_a_lora_counts_by_its_content_and_scale(serve, model, tmp_path):
    lora, answers = tmp_path / "lora.gguf", [serve(PROMPT)[0]]
    for seed, scale in ((0, 1.0), (0, 0.3), (1, 0.3)):
        make_random_lora(lora, seed=seed)
        options = {"lora_path": str(lora), "lora_scale": scale}
        expected = answer(load(model, **options), PROMPT)
        assert expected not in answers
        answers.append(expected)
        for restored in (0, HIT):
            result, usage = serve(PROMPT, **options)
            assert result == expected and usage.restored_tokens == restored


PROGRAM = """
import sys, llama_cpp
llm = llama_cpp.Llama(sys.argv[1], lora_path=sys.argv[2] or None, lora_scale=0.3, n_threads=1,
                      n_threads_batch=1, verbose=False)
import kvtier.llama_cpp
cache = kvtier.llama_cpp.attach(llm)
llm(%r, max_tokens=1)
print(cache.usage.restored_tokens, end="")
"""


def restored_by_a_program(daemon, model, lora="", drift="", **env):
    """It loads the model before it imports kvtier, and neither flushes nor closes."""
    env = {**os.environ, "KVTIER_RUNTIME_DIR": str(daemon.runtime_dir), **env}
    command = [sys.executable, "-c", PROGRAM % PROMPT, model, lora]
    ran = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    warnings = [f"differs in {drift!r};" in line for line in ran.stderr.splitlines()]
    assert warnings == ([True] if drift else []), ran.stderr
    return int(ran.stdout)


def test_programs_share_kv_unless_their_builds_differ(daemon, serve, model, tmp_path):
    make_random_lora(lora := tmp_path / "lora.gguf")
    libraries = shutil.copytree(f"{sys.prefix}/llama/lib", tmp_path / "lib", symlinks=True)
    with open(libraries / "libggml-cpu.so", "ab") as library:
        library.write(b"patched")
    assert restored_by_a_program(daemon, model) == 0
    assert restored_by_a_program(daemon, model) == HIT
    patched = {"LLAMA_CPP_LIB_PATH": str(libraries)}
    assert restored_by_a_program(daemon, model, drift="engine_format", **patched) == 0
    serve(PROMPT, lora_path=str(lora), lora_scale=0.3)
    assert restored_by_a_program(daemon, model, lora) == HIT


LATE_IMPORT = """
import sys, llama_cpp
llm = llama_cpp.Llama(sys.argv[1], n_threads=1, n_threads_batch=1, verbose=False)
llama_cpp.llama_set_adapter_lora(
    llm.ctx, llama_cpp.llama_adapter_lora_init(llm.model, sys.argv[2].encode()), 1
)
import kvtier.llama_cpp
cache = kvtier.llama_cpp.attach(llm, runtime_dir=sys.argv[3])
llm("a" * 300, max_tokens=1)
cache.flush()
assert cache.usage.published_tokens
llama_cpp.llama_set_adapters_lora(llm.ctx, None, 0, None)
llm.reset()
llm("a" * 300, max_tokens=1)
assert not cache.usage.restored_tokens and "import it first" in cache.usage.reasons[0]
"""


def test_kv_of_an_unseen_adapter_is_not_restored_once_it_is_removed(daemon, model, tmp_path):
    make_random_lora(lora := tmp_path / "lora.gguf")
    subprocess.run([sys.executable, "-c", LATE_IMPORT, model, lora, daemon.runtime_dir], check=True)


def test_an_untested_release_of_the_engine_is_left_alone(attached, monkeypatch):
    monkeypatch.setattr(llama_cpp, "__version__", "0.4.0")
    assert "llama-cpp-python is 0.4.0; install" in attached()[1].unsupported


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tenent": "a"}, "no setting 'tenent'"),
        ({"tokens_per_segment": 0}, "tokens_per_segment is 0"),
        ({"lookup_timeout": -1}, "lookup_timeout is -1"),
    ],
)
def test_a_bad_setting_is_named(attached, settings, message):
    with pytest.raises(ValueError, match=message):
        attached(settings=settings)
