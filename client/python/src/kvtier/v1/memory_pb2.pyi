from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor
MEMORY_ACTION_GET_ARENA: MemoryAction
MEMORY_ACTION_GET_EXIT_SIGNAL: MemoryAction
MEMORY_ACTION_GET_GPU_POOL: MemoryAction
MEMORY_ACTION_GIVE_BUFFER: MemoryAction
MEMORY_ACTION_UNSPECIFIED: MemoryAction

class MemoryReply(_message.Message):
    __slots__ = ["code", "descriptor_id", "message"]
    CODE_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTOR_ID_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    descriptor_id: int
    message: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., descriptor_id: _Optional[int] = ...) -> None: ...

class MemoryRequest(_message.Message):
    __slots__ = ["action", "device", "worker_token"]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    WORKER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    action: MemoryAction
    device: str
    worker_token: bytes
    def __init__(self, worker_token: _Optional[bytes] = ..., action: _Optional[_Union[MemoryAction, str]] = ..., device: _Optional[str] = ...) -> None: ...

class MemoryAction(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
