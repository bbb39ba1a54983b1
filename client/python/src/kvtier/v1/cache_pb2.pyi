from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DECLINE_NONE: Decline
DECLINE_QUEUE_TOO_LONG: Decline
DECLINE_SLOWER_THAN_PREFILL: Decline
DESCRIPTOR: _descriptor.FileDescriptor
HINT_ENDED: Hint
HINT_NONE: Hint
HINT_RETURNS_SOON: Hint
HIT_RULE_EVERY_SEGMENT: HitRule
HIT_RULE_SNAPSHOT: HitRule
HIT_RULE_TRAILING_WINDOW: HitRule
MISS_REASON_EVICTED: MissReason
MISS_REASON_INCOMPLETE: MissReason
MISS_REASON_INVALIDATED: MissReason
MISS_REASON_NEVER_SEEN: MissReason
MISS_REASON_NONE: MissReason
MISS_REASON_NOT_ADMITTED: MissReason
MISS_REASON_OTHER_NAMESPACE: MissReason
MISS_REASON_UNAVAILABLE: MissReason
OUTCOME_ABANDONED: Outcome
OUTCOME_BEING_PUBLISHED: Outcome
OUTCOME_DECLINED: Outcome
OUTCOME_DUPLICATE: Outcome
OUTCOME_NO_ROOM: Outcome
OUTCOME_STORED: Outcome
OUTCOME_UNSPECIFIED: Outcome
RESET_MASS_CHANGE: Reset
RESET_NONE: Reset
RESET_OVERFLOW: Reset
RESET_START: Reset
SHORTFALL_CANCELLED: Shortfall
SHORTFALL_DAMAGED: Shortfall
SHORTFALL_DEVICE_ERROR: Shortfall
SHORTFALL_NONE: Shortfall
SHORTFALL_NO_ROOM: Shortfall
SHORTFALL_READ_ERROR: Shortfall
TIER_GPU: Tier
TIER_RAM: Tier
TIER_SSD: Tier
TIER_UNSPECIFIED: Tier

class AcquireReply(_message.Message):
    __slots__ = ["declined", "hit", "lease", "miss", "timings"]
    DECLINED_FIELD_NUMBER: _ClassVar[int]
    HIT_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    MISS_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    declined: Decline
    hit: Hit
    lease: int
    miss: Miss
    timings: Timings
    def __init__(self, hit: _Optional[_Union[Hit, _Mapping]] = ..., lease: _Optional[int] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., declined: _Optional[_Union[Decline, str]] = ..., miss: _Optional[_Union[Miss, _Mapping]] = ...) -> None: ...

class AcquireRequest(_message.Message):
    __slots__ = ["chain", "devices", "have", "lease_milliseconds", "request_id", "tail_tokens", "worker_token"]
    CHAIN_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    HAVE_FIELD_NUMBER: _ClassVar[int]
    LEASE_MILLISECONDS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TAIL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    WORKER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    chain: Chain
    devices: _containers.RepeatedScalarFieldContainer[str]
    have: int
    lease_milliseconds: int
    request_id: bytes
    tail_tokens: int
    worker_token: bytes
    def __init__(self, worker_token: _Optional[bytes] = ..., chain: _Optional[_Union[Chain, _Mapping]] = ..., have: _Optional[int] = ..., request_id: _Optional[bytes] = ..., lease_milliseconds: _Optional[int] = ..., devices: _Optional[_Iterable[str]] = ..., tail_tokens: _Optional[int] = ...) -> None: ...

class AttachReply(_message.Message):
    __slots__ = ["arena_view", "boot_id", "limits", "smallest_direct_piece_bytes", "worker_token"]
    ARENA_VIEW_FIELD_NUMBER: _ClassVar[int]
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    SMALLEST_DIRECT_PIECE_BYTES_FIELD_NUMBER: _ClassVar[int]
    WORKER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    arena_view: bool
    boot_id: bytes
    limits: Limits
    smallest_direct_piece_bytes: int
    worker_token: bytes
    def __init__(self, worker_token: _Optional[bytes] = ..., boot_id: _Optional[bytes] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., arena_view: bool = ..., smallest_direct_piece_bytes: _Optional[int] = ...) -> None: ...

class AttachRequest(_message.Message):
    __slots__ = ["worker_name"]
    WORKER_NAME_FIELD_NUMBER: _ClassVar[int]
    worker_name: str
    def __init__(self, worker_name: _Optional[str] = ...) -> None: ...

class Buffer(_message.Message):
    __slots__ = ["cuda_ipc", "cuda_vmm", "memfd"]
    CUDA_IPC_FIELD_NUMBER: _ClassVar[int]
    CUDA_VMM_FIELD_NUMBER: _ClassVar[int]
    MEMFD_FIELD_NUMBER: _ClassVar[int]
    cuda_ipc: CudaIpc
    cuda_vmm: CudaVmm
    memfd: int
    def __init__(self, memfd: _Optional[int] = ..., cuda_ipc: _Optional[_Union[CudaIpc, _Mapping]] = ..., cuda_vmm: _Optional[_Union[CudaVmm, _Mapping]] = ...) -> None: ...

class CancelReply(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class CancelRequest(_message.Message):
    __slots__ = ["boot_id", "transfer_id", "worker_token"]
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_ID_FIELD_NUMBER: _ClassVar[int]
    WORKER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    boot_id: bytes
    transfer_id: int
    worker_token: bytes
    def __init__(self, worker_token: _Optional[bytes] = ..., transfer_id: _Optional[int] = ..., boot_id: _Optional[bytes] = ...) -> None: ...

class Chain(_message.Message):
    __slots__ = ["generation", "key_bytes", "keys", "namespace_id"]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    KEY_BYTES_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    generation: int
    key_bytes: int
    keys: bytes
    namespace_id: bytes
    def __init__(self, namespace_id: _Optional[bytes] = ..., keys: _Optional[bytes] = ..., key_bytes: _Optional[int] = ..., generation: _Optional[int] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ["data", "group", "offset_bytes", "position", "segment_bytes"]
    DATA_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    group: int
    offset_bytes: int
    position: int
    segment_bytes: int
    def __init__(self, position: _Optional[int] = ..., group: _Optional[int] = ..., segment_bytes: _Optional[int] = ..., offset_bytes: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class CloseNamespaceReply(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class CloseNamespaceRequest(_message.Message):
    __slots__ = ["namespace_id", "worker_token"]
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    WORKER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    namespace_id: bytes
    worker_token: bytes
    def __init__(self, worker_token: _Optional[bytes] = ..., namespace_id: _Optional[bytes] = ...) -> None: ...

class CloseViewReply(_message.Message):
    __slots__ = ["held"]
    HELD_FIELD_NUMBER: _ClassVar[int]
    held: bool
    def __init__(self, held: bool = ...) -> None: ...

class CloseViewRequest(_message.Message):
    __slots__ = ["view", "worker_token"]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    WORKER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    view: int
    worker_token: bytes
    def __init__(self, worker_token: _Optional[bytes] = ..., view: _Optional[int] = ...) -> None: ...

class CudaIpc(_message.Message):
    __slots__ = ["device", "handle", "offset_bytes", "size_bytes"]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    device: str
    handle: bytes
    offset_bytes: int
    size_bytes: int
    def __init__(self, device: _Optional[str] = ..., handle: _Optional[bytes] = ..., offset_bytes: _Optional[int] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class CudaVmm(_message.Message):
    __slots__ = ["chunks", "device", "offset_bytes", "size_bytes"]
    class Chunk(_message.Message):
        __slots__ = ["descriptor_id", "size_bytes"]
        DESCRIPTOR_ID_FIELD_NUMBER: _ClassVar[int]
        SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
        descriptor_id: int
        size_bytes: int
        def __init__(self, descriptor_id: _Optional[int] = ..., size_bytes: _Optional[int] = ...) -> None: ...
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    chunks: _containers.RepeatedCompositeFieldContainer[CudaVmm.Chunk]
    device: str
    offset_bytes: int
    size_bytes: int
    def __init__(self, device: _Optional[str] = ..., chunks: _Optional[_Iterable[_Union[CudaVmm.Chunk, _Mapping]]] = ..., offset_bytes: _Optional[int] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class Extent(_message.Message):
    __slots__ = ["offset_bytes", "size_bytes"]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    offset_bytes: int
    size_bytes: int
    def __init__(self, offset_bytes: _Optional[int] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class Flag(_message.Message):
    __slots__ = ["value", "word"]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    WORD_FIELD_NUMBER: _ClassVar[int]
    value: int
    word: int
    def __init__(self, word: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...

class GpuPool(_message.Message):
    __slots__ = ["device", "size_bytes"]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    device: str
    size_bytes: int
    def __init__(self, device: _Optional[str] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class Group(_message.Message):
    __slots__ = ["replicated", "rule", "window_segments"]
    REPLICATED_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    replicated: bool
    rule: HitRule
    window_segments: int
    def __init__(self, rule: _Optional[_Union[HitRule, str]] = ..., window_segments: _Optional[int] = ..., replicated: bool = ...) -> None: ...

class Hit(_message.Message):
    __slots__ = ["length", "tiers"]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    length: int
    tiers: _containers.RepeatedCompositeFieldContainer[TierRun]
    def __init__(self, length: _Optional[int] = ..., tiers: _Optional[_Iterable[_Union[TierRun, _Mapping]]] = ...) -> None: ...

class InlineSegment(_message.Message):
    __slots__ = ["group", "position", "size_bytes"]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    group: int
    position: int
    size_bytes: int
    def __init__(self, position: _Optional[int] = ..., group: _Optional[int] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class LayerProgress(_message.Message):
    __slots__ = ["complete", "recorded"]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    RECORDED_FIELD_NUMBER: _ClassVar[int]
    complete: int
    recorded: int
    def __init__(self, recorded: _Optional[int] = ..., complete: _Optional[int] = ...) -> None: ...

class Layout(_message.Message):
    __slots__ = ["block_count", "planes"]
    BLOCK_COUNT_FIELD_NUMBER: _ClassVar[int]
    PLANES_FIELD_NUMBER: _ClassVar[int]
    block_count: int
    planes: _containers.RepeatedCompositeFieldContainer[Plane]
    def __init__(self, block_count: _Optional[int] = ..., planes: _Optional[_Iterable[_Union[Plane, _Mapping]]] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ["max_key_bytes", "max_keys_per_call", "max_leases_per_worker", "max_message_bytes", "max_note_bytes", "max_queued_bytes_per_worker", "max_regions_per_worker", "max_segment_bytes", "max_transfers_per_worker"]
    MAX_KEYS_PER_CALL_FIELD_NUMBER: _ClassVar[int]
    MAX_KEY_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_LEASES_PER_WORKER_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_NOTE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUED_BYTES_PER_WORKER_FIELD_NUMBER: _ClassVar[int]
    MAX_REGIONS_PER_WORKER_FIELD_NUMBER: _ClassVar[int]
    MAX_SEGMENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_TRANSFERS_PER_WORKER_FIELD_NUMBER: _ClassVar[int]
    max_key_bytes: int
    max_keys_per_call: int
    max_leases_per_worker: int
    max_message_bytes: int
    max_note_bytes: int
    max_queued_bytes_per_worker: int
    max_regions_per_worker: int
    max_segment_bytes: int
    max_transfers_per_worker: int
    def __init__(self, max_key_bytes: _Optional[int] = ..., max_keys_per_call: _Optional[int] = ..., max_message_bytes: _Optional[int] = ..., max_segment_bytes: _Optional[int] = ..., max_regions_per_worker: _Optional[int] = ..., max_leases_per_worker: _Optional[int] = ..., max_transfers_per_worker: _Optional[int] = ..., max_queued_bytes_per_worker: _Optional[int] = ..., max_note_bytes: _Optional[int] = ...) -> None: ...

class LoadReply(_message.Message):
    __slots__ = ["copied_length", "layers", "result"]
    COPIED_LENGTH_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    copied_length: int
    layers: LayerProgress
    result: LoadResult
    def __init__(self, copied_length: _Optional[int] = ..., result: _Optional[_Union[LoadResult, _Mapping]] = ..., layers: _Optional[_Union[LayerProgress, _Mapping]] = ...) -> None: ...

class LoadRequest(_message.Message):
    __slots__ = ["after", "after_event", "layers", "lease", "placements", "progress", "shard", "transfer_id", "worker_token"]
    AFTER_EVENT_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    PLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_ID_FIELD_NUMBER: _ClassVar[int]
    WORKER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    after: Flag
    after_event: bytes
    layers: int
    lease: int
    placements: _containers.RepeatedCompositeFieldContainer[Placement]
    progress: bool
    shard: int
    transfer_id: int
    worker_token: bytes
    def __init__(self, worker_token: _Optional[bytes] = ..., lease: _Optional[int] = ..., shard: _Optional[int] = ..., placements: _Optional[_Iterable[_Union[Placement, _Mapping]]] = ..., transfer_id: _Optional[int] = ..., progress: bool = ..., after_event: _Optional[bytes] = ..., after: _Optional[_Union[Flag, _Mapping]] = ..., layers: _Optional[int] = ...) -> None: ...

class LoadResult(_message.Message):
    __slots__ = ["shortfall", "timings", "valid_length"]
    SHORTFALL_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    VALID_LENGTH_FIELD_NUMBER: _ClassVar[int]
    shortfall: Shortfall
    timings: Timings
    valid_length: int
    def __init__(self, valid_length: _Optional[int] = ..., shortfall: _Optional[_Union[Shortfall, str]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ...) -> None: ...

class Miss(_message.Message):
    __slots__ = ["differing_fields", "reason", "seconds_ago"]
    DIFFERING_FIELDS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    SECONDS_AGO_FIELD_NUMBER: _ClassVar[int]
    differing_fields: _containers.RepeatedScalarFieldContainer[str]
    reason: MissReason
    seconds_ago: float
    def __init__(self, reason: _Optional[_Union[MissReason, str]] = ..., seconds_ago: _Optional[float] = ..., differing_fields: _Optional[_Iterable[str]] = ...) -> None: ...

class NamespaceDescriptor(_message.Message):
    __slots__ = ["engine", "engine_format", "extras", "first_layer", "hash_scheme", "key_dtype", "layer_count", "layout", "model", "quantization", "rope", "tenant", "tokens_per_segment", "value_dtype", "weights"]
    class ExtrasEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FORMAT_FIELD_NUMBER: _ClassVar[int]
    EXTRAS_FIELD_NUMBER: _ClassVar[int]
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    HASH_SCHEME_FIELD_NUMBER: _ClassVar[int]
    KEY_DTYPE_FIELD_NUMBER: _ClassVar[int]
    LAYER_COUNT_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    ROPE_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_SEGMENT_FIELD_NUMBER: _ClassVar[int]
    VALUE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    engine: str
    engine_format: str
    extras: _containers.ScalarMap[str, str]
    first_layer: int
    hash_scheme: str
    key_dtype: str
    layer_count: int
    layout: str
    model: str
    quantization: str
    rope: str
    tenant: str
    tokens_per_segment: int
    value_dtype: str
    weights: str
    def __init__(self, model: _Optional[str] = ..., engine: _Optional[str] = ..., engine_format: _Optional[str] = ..., weights: _Optional[str] = ..., quantization: _Optional[str] = ..., key_dtype: _Optional[str] = ..., value_dtype: _Optional[str] = ..., rope: _Optional[str] = ..., layout: _Optional[str] = ..., tokens_per_segment: _Optional[int] = ..., first_layer: _Optional[int] = ..., layer_count: _Optional[int] = ..., hash_scheme: _Optional[str] = ..., tenant: _Optional[str] = ..., extras: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Note(_message.Message):
    __slots__ = ["data", "position"]
    DATA_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    position: int
    def __init__(self, position: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class OpenNamespaceReply(_message.Message):
    __slots__ = ["generation", "namespace_id"]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    generation: int
    namespace_id: bytes
    def __init__(self, namespace_id: _Optional[bytes] = ..., generation: _Optional[int] = ...) -> None: ...

class OpenNamespaceRequest(_message.Message):
    __slots__ = ["description", "expected_generation", "groups", "shards", "worker_token"]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_GENERATION_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    WORKER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    description: NamespaceDescriptor
    expected_generation: int
    groups: _containers.RepeatedCompositeFieldContainer[Group]
    shards: Shards
    worker_token: bytes
    def __init__(self, worker_token: _Optional[bytes] = ..., description: _Optional[_Union[NamespaceDescriptor, _Mapping]] = ..., groups: _Optional[_Iterable[_Union[Group, _Mapping]]] = ..., shards: _Optional[_Union[Shards, _Mapping]] = ..., expected_generation: _Optional[int] = ...) -> None: ...

class Placement(_message.Message):
    __slots__ = ["blocks", "group", "position", "ranges", "region"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    RANGES_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    blocks: _containers.RepeatedScalarFieldContainer[int]
    group: int
    position: int
    ranges: _containers.RepeatedCompositeFieldContainer[Range]
    region: int
    def __init__(self, position: _Optional[int] = ..., group: _Optional[int] = ..., region: _Optional[int] = ..., blocks: _Optional[_Iterable[int]] = ..., ranges: _Optional[_Iterable[_Union[Range, _Mapping]]] = ...) -> None: ...

class Plane(_message.Message):
    __slots__ = ["block_stride_bytes", "buffer", "offset_bytes", "repeats", "run_bytes"]
    BLOCK_STRIDE_BYTES_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    REPEATS_FIELD_NUMBER: _ClassVar[int]
    RUN_BYTES_FIELD_NUMBER: _ClassVar[int]
    block_stride_bytes: int
    buffer: int
    offset_bytes: int
    repeats: _containers.RepeatedCompositeFieldContainer[Stride]
    run_bytes: int
    def __init__(self, buffer: _Optional[int] = ..., offset_bytes: _Optional[int] = ..., block_stride_bytes: _Optional[int] = ..., run_bytes: _Optional[int] = ..., repeats: _Optional[_Iterable[_Union[Stride, _Mapping]]] = ...) -> None: ...

class ProbeReply(_message.Message):
    __slots__ = ["hit", "timings"]
    HIT_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    hit: Hit
    timings: Timings
    def __init__(self, hit: _Optional[_Union[Hit, _Mapping]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ...) -> None: ...

class ProbeRequest(_message.Message):
    __slots__ = ["chain", "devices", "have", "worker_token"]
    CHAIN_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    HAVE_FIELD_NUMBER: _ClassVar[int]
    WORKER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    chain: Chain
    devices: _containers.RepeatedScalarFieldContainer[str]
    have: int
    worker_token: bytes
    def __init__(self, worker_token: _Optional[bytes] = ..., chain: _Optional[_Union[Chain, _Mapping]] = ..., have: _Optional[int] = ..., devices: _Optional[_Iterable[str]] = ...) -> None: ...

class PublishBegin(_message.Message):
    __slots__ = ["after", "after_event", "chain", "notes", "placements", "shard", "transfer_id", "worker_token"]
    AFTER_EVENT_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    CHAIN_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    PLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_ID_FIELD_NUMBER: _ClassVar[int]
    WORKER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    after: Flag
    after_event: bytes
    chain: Chain
    notes: _containers.RepeatedCompositeFieldContainer[Note]
    placements: _containers.RepeatedCompositeFieldContainer[Placement]
    shard: int
    transfer_id: int
    worker_token: bytes
    def __init__(self, worker_token: _Optional[bytes] = ..., chain: _Optional[_Union[Chain, _Mapping]] = ..., shard: _Optional[int] = ..., placements: _Optional[_Iterable[_Union[Placement, _Mapping]]] = ..., transfer_id: _Optional[int] = ..., after_event: _Optional[bytes] = ..., after: _Optional[_Union[Flag, _Mapping]] = ..., notes: _Optional[_Iterable[_Union[Note, _Mapping]]] = ...) -> None: ...

class PublishConfirm(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class PublishReply(_message.Message):
    __slots__ = ["result", "staged"]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    STAGED_FIELD_NUMBER: _ClassVar[int]
    result: PublishResult
    staged: PublishStaged
    def __init__(self, staged: _Optional[_Union[PublishStaged, _Mapping]] = ..., result: _Optional[_Union[PublishResult, _Mapping]] = ...) -> None: ...

class PublishRequest(_message.Message):
    __slots__ = ["begin", "confirm"]
    BEGIN_FIELD_NUMBER: _ClassVar[int]
    CONFIRM_FIELD_NUMBER: _ClassVar[int]
    begin: PublishBegin
    confirm: PublishConfirm
    def __init__(self, begin: _Optional[_Union[PublishBegin, _Mapping]] = ..., confirm: _Optional[_Union[PublishConfirm, _Mapping]] = ...) -> None: ...

class PublishResult(_message.Message):
    __slots__ = ["dropped_segments", "outcomes", "timings"]
    DROPPED_SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    dropped_segments: int
    outcomes: _containers.RepeatedScalarFieldContainer[Outcome]
    timings: Timings
    def __init__(self, outcomes: _Optional[_Iterable[_Union[Outcome, str]]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., dropped_segments: _Optional[int] = ...) -> None: ...

class PublishStaged(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class Range(_message.Message):
    __slots__ = ["buffer", "offset_bytes", "size_bytes"]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    buffer: int
    offset_bytes: int
    size_bytes: int
    def __init__(self, buffer: _Optional[int] = ..., offset_bytes: _Optional[int] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class ReadReply(_message.Message):
    __slots__ = ["chunk", "result"]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    chunk: Chunk
    result: LoadResult
    def __init__(self, chunk: _Optional[_Union[Chunk, _Mapping]] = ..., result: _Optional[_Union[LoadResult, _Mapping]] = ...) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ["first_position", "lease", "shard", "worker_token"]
    FIRST_POSITION_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    WORKER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    first_position: int
    lease: int
    shard: int
    worker_token: bytes
    def __init__(self, worker_token: _Optional[bytes] = ..., lease: _Optional[int] = ..., shard: _Optional[int] = ..., first_position: _Optional[int] = ...) -> None: ...

class RegisterReply(_message.Message):
    __slots__ = ["region"]
    REGION_FIELD_NUMBER: _ClassVar[int]
    region: int
    def __init__(self, region: _Optional[int] = ...) -> None: ...

class RegisterRequest(_message.Message):
    __slots__ = ["buffers", "flags_memfd", "layout", "region", "staging", "worker_token"]
    BUFFERS_FIELD_NUMBER: _ClassVar[int]
    FLAGS_MEMFD_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    STAGING_FIELD_NUMBER: _ClassVar[int]
    WORKER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    buffers: _containers.RepeatedCompositeFieldContainer[Buffer]
    flags_memfd: int
    layout: Layout
    region: int
    staging: Staging
    worker_token: bytes
    def __init__(self, worker_token: _Optional[bytes] = ..., buffers: _Optional[_Iterable[_Union[Buffer, _Mapping]]] = ..., layout: _Optional[_Union[Layout, _Mapping]] = ..., region: _Optional[int] = ..., flags_memfd: _Optional[int] = ..., staging: _Optional[_Union[Staging, _Mapping]] = ...) -> None: ...

class ReleaseReply(_message.Message):
    __slots__ = ["held"]
    HELD_FIELD_NUMBER: _ClassVar[int]
    held: bool
    def __init__(self, held: bool = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ["lease", "worker_token"]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    WORKER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    lease: int
    worker_token: bytes
    def __init__(self, worker_token: _Optional[bytes] = ..., lease: _Optional[int] = ...) -> None: ...

class ReportReply(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class ReportRequest(_message.Message):
    __slots__ = ["decode_event_seconds", "export_seconds", "hint", "import_seconds", "last_key", "namespace_id", "output_tokens", "prefill_seconds", "prefill_start_tokens", "prefill_tokens", "tpot_seconds", "ttft_seconds", "worker_token"]
    DECODE_EVENT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EXPORT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HINT_FIELD_NUMBER: _ClassVar[int]
    IMPORT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LAST_KEY_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_START_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TPOT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TTFT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WORKER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    decode_event_seconds: _containers.RepeatedScalarFieldContainer[float]
    export_seconds: float
    hint: Hint
    import_seconds: float
    last_key: bytes
    namespace_id: bytes
    output_tokens: int
    prefill_seconds: float
    prefill_start_tokens: int
    prefill_tokens: int
    tpot_seconds: float
    ttft_seconds: float
    worker_token: bytes
    def __init__(self, worker_token: _Optional[bytes] = ..., ttft_seconds: _Optional[float] = ..., tpot_seconds: _Optional[float] = ..., decode_event_seconds: _Optional[_Iterable[float]] = ..., output_tokens: _Optional[int] = ..., prefill_seconds: _Optional[float] = ..., prefill_tokens: _Optional[int] = ..., export_seconds: _Optional[float] = ..., import_seconds: _Optional[float] = ..., namespace_id: _Optional[bytes] = ..., prefill_start_tokens: _Optional[int] = ..., last_key: _Optional[bytes] = ..., hint: _Optional[_Union[Hint, str]] = ...) -> None: ...

class Shards(_message.Message):
    __slots__ = ["pipeline_parallel", "tensor_parallel"]
    PIPELINE_PARALLEL_FIELD_NUMBER: _ClassVar[int]
    TENSOR_PARALLEL_FIELD_NUMBER: _ClassVar[int]
    pipeline_parallel: int
    tensor_parallel: int
    def __init__(self, tensor_parallel: _Optional[int] = ..., pipeline_parallel: _Optional[int] = ...) -> None: ...

class Staging(_message.Message):
    __slots__ = ["device", "reason"]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    device: str
    reason: str
    def __init__(self, device: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class Stride(_message.Message):
    __slots__ = ["count", "stride_bytes"]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    STRIDE_BYTES_FIELD_NUMBER: _ClassVar[int]
    count: int
    stride_bytes: int
    def __init__(self, count: _Optional[int] = ..., stride_bytes: _Optional[int] = ...) -> None: ...

class TierRun(_message.Message):
    __slots__ = ["positions", "tier"]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    positions: int
    tier: Tier
    def __init__(self, tier: _Optional[_Union[Tier, str]] = ..., positions: _Optional[int] = ...) -> None: ...

class Timings(_message.Message):
    __slots__ = ["decode_seconds", "export_seconds", "import_seconds", "lookup_seconds", "queue_seconds", "read_seconds", "verify_seconds"]
    DECODE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EXPORT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IMPORT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    READ_SECONDS_FIELD_NUMBER: _ClassVar[int]
    VERIFY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    decode_seconds: float
    export_seconds: float
    import_seconds: float
    lookup_seconds: float
    queue_seconds: float
    read_seconds: float
    verify_seconds: float
    def __init__(self, lookup_seconds: _Optional[float] = ..., queue_seconds: _Optional[float] = ..., read_seconds: _Optional[float] = ..., verify_seconds: _Optional[float] = ..., import_seconds: _Optional[float] = ..., export_seconds: _Optional[float] = ..., decode_seconds: _Optional[float] = ...) -> None: ...

class UnregisterReply(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class UnregisterRequest(_message.Message):
    __slots__ = ["region", "worker_token"]
    REGION_FIELD_NUMBER: _ClassVar[int]
    WORKER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    region: int
    worker_token: bytes
    def __init__(self, worker_token: _Optional[bytes] = ..., region: _Optional[int] = ...) -> None: ...

class ViewReply(_message.Message):
    __slots__ = ["end_position", "gpu_pool", "result", "segments", "view"]
    END_POSITION_FIELD_NUMBER: _ClassVar[int]
    GPU_POOL_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    end_position: int
    gpu_pool: GpuPool
    result: LoadResult
    segments: _containers.RepeatedCompositeFieldContainer[ViewedSegment]
    view: int
    def __init__(self, view: _Optional[int] = ..., segments: _Optional[_Iterable[_Union[ViewedSegment, _Mapping]]] = ..., end_position: _Optional[int] = ..., result: _Optional[_Union[LoadResult, _Mapping]] = ..., gpu_pool: _Optional[_Union[GpuPool, _Mapping]] = ...) -> None: ...

class ViewRequest(_message.Message):
    __slots__ = ["first_position", "gpu", "lease", "max_bytes", "shard", "sizes_only", "worker_token"]
    FIRST_POSITION_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SIZES_ONLY_FIELD_NUMBER: _ClassVar[int]
    WORKER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    first_position: int
    gpu: bool
    lease: int
    max_bytes: int
    shard: int
    sizes_only: bool
    worker_token: bytes
    def __init__(self, worker_token: _Optional[bytes] = ..., lease: _Optional[int] = ..., shard: _Optional[int] = ..., first_position: _Optional[int] = ..., max_bytes: _Optional[int] = ..., gpu: bool = ..., sizes_only: bool = ...) -> None: ...

class ViewedSegment(_message.Message):
    __slots__ = ["extents", "group", "position"]
    EXTENTS_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    extents: _containers.RepeatedCompositeFieldContainer[Extent]
    group: int
    position: int
    def __init__(self, position: _Optional[int] = ..., group: _Optional[int] = ..., extents: _Optional[_Iterable[_Union[Extent, _Mapping]]] = ...) -> None: ...

class WatchReply(_message.Message):
    __slots__ = ["ends_snapshot", "positions", "reset"]
    ENDS_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    RESET_FIELD_NUMBER: _ClassVar[int]
    ends_snapshot: bool
    positions: _containers.RepeatedCompositeFieldContainer[WatchedPosition]
    reset: Reset
    def __init__(self, reset: _Optional[_Union[Reset, str]] = ..., positions: _Optional[_Iterable[_Union[WatchedPosition, _Mapping]]] = ..., ends_snapshot: bool = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ["namespace_id", "worker_token"]
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    WORKER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    namespace_id: bytes
    worker_token: bytes
    def __init__(self, worker_token: _Optional[bytes] = ..., namespace_id: _Optional[bytes] = ...) -> None: ...

class WatchedPosition(_message.Message):
    __slots__ = ["has_every_group", "in_ram", "key", "note", "on_ssd", "parent", "stored"]
    HAS_EVERY_GROUP_FIELD_NUMBER: _ClassVar[int]
    IN_RAM_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    ON_SSD_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    has_every_group: bool
    in_ram: bool
    key: bytes
    note: bytes
    on_ssd: bool
    parent: bytes
    stored: bool
    def __init__(self, key: _Optional[bytes] = ..., parent: _Optional[bytes] = ..., stored: bool = ..., in_ram: bool = ..., on_ssd: bool = ..., has_every_group: bool = ..., note: _Optional[bytes] = ...) -> None: ...

class WriteBegin(_message.Message):
    __slots__ = ["chain", "notes", "segments", "shard", "worker_token"]
    CHAIN_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    WORKER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    chain: Chain
    notes: _containers.RepeatedCompositeFieldContainer[Note]
    segments: _containers.RepeatedCompositeFieldContainer[InlineSegment]
    shard: int
    worker_token: bytes
    def __init__(self, worker_token: _Optional[bytes] = ..., chain: _Optional[_Union[Chain, _Mapping]] = ..., shard: _Optional[int] = ..., segments: _Optional[_Iterable[_Union[InlineSegment, _Mapping]]] = ..., notes: _Optional[_Iterable[_Union[Note, _Mapping]]] = ...) -> None: ...

class WriteRequest(_message.Message):
    __slots__ = ["begin", "data"]
    BEGIN_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    begin: WriteBegin
    data: bytes
    def __init__(self, begin: _Optional[_Union[WriteBegin, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class HitRule(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class Tier(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class MissReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class Decline(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class Shortfall(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class Hint(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class Reset(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
