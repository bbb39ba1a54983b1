"""Round-trips a segment as a generic gRPC client, knowing only what reflection tells it.

usage: reflection_client.py SOCKET
"""

import os
import queue
import sys

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

SERVICE = "kvtier.v1.Cache"
TIMEOUT = 60


def main() -> None:
    channel = grpc.insecure_channel(f"unix:{sys.argv[1]}")
    database = ProtoReflectionDescriptorDatabase(channel)
    assert SERVICE in database.get_services(), database.get_services()
    methods = DescriptorPool(database).FindServiceByName(SERVICE).methods_by_name

    def call(name, requests):
        """Gives the replies. On the wire, every kind of call is a stream each way."""
        request_type = GetMessageClass(methods[name].input_type)
        stub = channel.stream_stream(
            f"/{SERVICE}/{name}",
            request_type.SerializeToString,
            GetMessageClass(methods[name].output_type).FromString,
        )
        return stub((request_type(**fields) for fields in requests), timeout=TIMEOUT)

    attach_requests = queue.SimpleQueue()
    attach_requests.put({"worker_name": "reflection"})
    attached = call("Attach", iter(attach_requests.get, None))
    worker = {"worker_token": next(attached).worker_token}

    description = {"model": "reflection", "tokens_per_segment": 16}
    (opened,) = call("OpenNamespace", [{**worker, "description": description}])
    chain = {"namespace_id": opened.namespace_id, "keys": os.urandom(32), "key_bytes": 32}

    segment = os.urandom(3_000_000)  # Read gives it in several chunks.
    begin = {**worker, "chain": chain, "segments": [{"size_bytes": len(segment)}]}
    list(call("Write", [{"begin": begin, "data": segment}]))

    (acquired,) = call("Acquire", [{**worker, "chain": chain}])
    assert acquired.hit.length == 1, acquired
    *chunks, last = call("Read", [{**worker, "lease": acquired.lease}])
    assert last.result.valid_length == 1, last
    assert b"".join(reply.chunk.data for reply in chunks) == segment
    attach_requests.put(None)
    print(f"round-tripped {len(segment)} bytes")


if __name__ == "__main__":
    main()
