import json
import subprocess

import pytest
import torch
from google.protobuf import descriptor_pb2
from support import ROOT

import kvtier
from kvtier.v1 import cache_pb2, memory_pb2

# The C++ client is held to the same file.
VECTORS = json.loads((ROOT / "tests/base/identity_vectors.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("vector", VECTORS["key_chains"])
@pytest.mark.parametrize("container", [list, torch.tensor])
def test_the_key_chain_has_fixed_values(vector, container):
    keys = kvtier.hash_tokens(
        container(vector["tokens"]),
        vector["tokens_per_segment"],
        adapter=vector["adapter"],
        salt=vector["salt"],
        media=[kvtier.Media(*item) for item in vector["media"]],
    )
    assert [key.hex() for key in keys] == vector["keys"]


@pytest.mark.parametrize("vector", VECTORS["namespaces"])
def test_the_namespace_id_has_a_fixed_value_that_the_daemon_shares(vector, client):
    groups = [kvtier.Group(kvtier.HitRule(rule), *rest) for rule, *rest in vector["groups"]]
    fields = {**vector["texts"], **vector["numbers"], "extras": vector["extras"]}
    spec = kvtier.NamespaceSpec(groups=groups, **fields)
    assert spec.digest().hex() == vector["id"]
    assert client.probe(client.open(spec), [b"key"]).error is None


@pytest.mark.parametrize("tokens", [[-1], [2**32], [1.5], [[1, 2]]])
def test_tokens_that_would_alias_others_are_refused(tokens):
    with pytest.raises(ValueError, match="tokens"):
        kvtier.hash_tokens(tokens, 1)


@pytest.mark.parametrize(
    "wrong", [{"model": ""}, {"tokens_per_segment": 0}, {"groups": []}, {"tensor_parallel": 257}]
)
def test_a_namespace_that_makes_no_sense_is_refused_by_field(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        kvtier.NamespaceSpec(**{"model": "m", "tokens_per_segment": 1, **wrong})


def test_keys_of_mixed_sizes_are_refused(client):
    space = client.open(kvtier.NamespaceSpec(model="m", tokens_per_segment=1))
    with pytest.raises(ValueError, match=r"\[1, 3\] bytes"):
        client.probe(space, [b"a", b"abc"])


@pytest.mark.parametrize("module", [cache_pb2, memory_pb2])
def test_the_committed_messages_match_the_proto_files(module, tmp_path):
    command = ["protoc", "-I", ROOT / "proto", "-o", tmp_path / "set", module.DESCRIPTOR.name]
    subprocess.run(command, check=True)
    (current,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    messages = list(current.message_type)
    for message in messages:
        messages += message.nested_type
        for field in message.field:
            field.ClearField("json_name")  # Generated code leaves it out.
    committed = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    assert committed == current, "run tools/generate-python-messages"


@pytest.mark.parametrize(
    ("ours", "prefix"),
    [
        (kvtier.Tier, "TIER_"),
        (kvtier.Decline, "DECLINE_"),
        (kvtier.Shortfall, "SHORTFALL_"),
        (kvtier.Outcome, "OUTCOME_"),
        (kvtier.HitRule, "HIT_RULE_"),
    ],
)
def test_the_enums_have_the_protocols_values(ours, prefix):
    theirs = dict(getattr(cache_pb2, ours.__name__).items())
    theirs.pop(prefix + "UNSPECIFIED", None)
    assert {prefix + each.name: each for each in ours if each.name != "UNKNOWN"} == theirs


def test_a_value_from_a_newer_daemon_is_unknown_and_no_success():
    assert kvtier.Outcome(99) == kvtier.Outcome.UNKNOWN
    assert not kvtier.LoadResult(0, kvtier.Shortfall(99)).complete
