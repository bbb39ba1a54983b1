"""Two routers that follow an engine's KV events: a strict model of one, and Dynamo's indexer."""

import contextlib
import fcntl
import json
import socket
import struct
import subprocess
import urllib.error
import urllib.request
from typing import NamedTuple

from layers import BLOCK
from msgspec import msgpack
from support import eventually
from vllm.distributed.kv_events import KVEventBatch

MEDIA = ("GPU", "CPU", "STORAGE")
DYNAMOS_SALT = "dynamo-cache-salt:"  # Dynamo's worker puts it before a request's salt.


class Match(NamedTuple):
    """How many tokens of a prompt an engine has in the GPU, up to RAM, and in all."""

    gpu: int
    cpu: int
    total: int


class StrictRouter:
    """Finds blocks by their tokens, as routers do. It fails on any event that one would count
    twice, or could not place."""

    def __init__(self, engine):
        self.events = []
        self._blocks = {medium: {} for medium in MEDIA}
        publisher = engine.scheduler.kv_event_publisher
        publish = publisher.publish

        def apply_and_publish(batch):
            for event in msgpack.decode(msgpack.encode(batch))[1]:
                self.events.append(event)
                self._apply(event)
            publish(batch)

        publisher.publish = apply_and_publish

    def match(self, tokens, lora_name=None, salt=None):
        parent, length, lengths = None, 0, []
        for medium in MEDIA:
            children = {place: block for block, place in self._blocks[medium].items()}
            while True:
                place = (parent, tuple(tokens[length : length + BLOCK]), lora_name, salt)
                if place not in children:
                    break
                parent, length, salt = children[place], length + BLOCK, None
            lengths.append(length)
        return Match(*lengths)

    def _apply(self, event):
        if event["type"] == "AllBlocksCleared":
            self._blocks = {medium: {} for medium in MEDIA}
            return
        blocks, is_ours = self._blocks[event["medium"]], event["medium"] != "GPU"
        if event["type"] == "BlockRemoved":
            for block in event["block_hashes"]:
                assert blocks.pop(block, None) or not is_ours, "a removal of an unknown block"
            return
        if not is_ours and event["kv_cache_spec_kind"] != "full_attention":
            return
        parent, tokens = event["parent_block_hash"], event["token_ids"]
        assert event["block_size"] == BLOCK and len(tokens) == BLOCK * len(event["block_hashes"])
        if parent and is_ours:
            assert parent in self._blocks["CPU"] or parent in self._blocks["STORAGE"], "an orphan"
        for index, block in enumerate(event["block_hashes"]):
            assert block not in blocks or not is_ours, "a block is announced twice"
            keys = (event.get("extra_keys") or {index: None})[index] or ()
            salt = next((k for k in keys if isinstance(k, str) and k != event["lora_name"]), None)
            own = tuple(tokens[index * BLOCK : (index + 1) * BLOCK])
            blocks[block], parent = (parent, own, event["lora_name"], salt), block


class Dynamo:
    """The indexer listens on every address, so it runs only where loopback is the only one."""

    _PORT = 8090

    def __init__(self, python, log):
        interfaces = [name for _, name in socket.if_nameindex()]
        assert interfaces == ["lo"], "tools/test-routers makes a network namespace for this test"
        with socket.socket() as any_socket:
            set_flags, up = 0x8914, 1
            fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))
        command = [python, "-m", "dynamo.indexer", "--port", str(self._PORT), "--threads", "1"]
        self._process = subprocess.Popen(command, stdout=log, stderr=log)
        self._http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._instances = []

    def await_start(self):
        def is_up():
            assert self._process.poll() is None, "the indexer has exited"
            with contextlib.suppress(urllib.error.URLError):
                return self._http.open(f"http://127.0.0.1:{self._PORT}/health").status == 200

        eventually(is_up, seconds=120)

    def close(self):
        self._process.kill()
        self._process.wait()

    def follow(self, engine, model):
        """As in a deployment, each run of an engine is a new instance."""
        self._instances.append(engine)
        config = engine.config.kv_events_config
        self._post(
            "register",
            instance_id=len(self._instances),
            model_name=model,
            block_size=BLOCK,
            endpoint=config.endpoint,
            replay_endpoint=config.replay_endpoint,
        )

    def nudge(self, engine):
        """The indexer asks for the batches that it has missed only when it sees a later one."""
        engine.scheduler.kv_event_publisher.publish(KVEventBatch(0, []))

    def match(self, engine, model, tokens, lora_name=None, salt=None):
        salt = salt and salt.removeprefix(DYNAMOS_SALT)
        answer = self._post(
            "query", model_name=model, token_ids=tokens, lora_name=lora_name, cache_salt=salt
        )
        found = answer["instances"].get(str(self._instances.index(engine) + 1))
        return Match(found["gpu"], found["cpu"], found["longest_matched"]) if found else (0, 0, 0)

    def _post(self, path, **body):
        request = urllib.request.Request(
            f"http://127.0.0.1:{self._PORT}/{path}",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with self._http.open(request) as reply:
            return json.load(reply)
