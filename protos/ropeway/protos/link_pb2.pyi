from ropeway.protos import inference_pb2 as _inference_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Protocol(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PROTOCOL_UNSPECIFIED: _ClassVar[Protocol]
    PROTOCOL_VERSION: _ClassVar[Protocol]
PROTOCOL_UNSPECIFIED: Protocol
PROTOCOL_VERSION: Protocol

class ToWorker(_message.Message):
    __slots__ = ("hello", "submit", "cancel", "vocabulary", "send_text")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    SUBMIT_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    SEND_TEXT_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    submit: Submit
    cancel: int
    vocabulary: Vocabulary
    send_text: str
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., submit: _Optional[_Union[Submit, _Mapping]] = ..., cancel: _Optional[int] = ..., vocabulary: _Optional[_Union[Vocabulary, _Mapping]] = ..., send_text: _Optional[str] = ...) -> None: ...

class ToRouter(_message.Message):
    __slots__ = ("welcome", "iteration")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    ITERATION_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    iteration: Iteration
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., iteration: _Optional[_Union[Iteration, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("protocol", "fingerprint", "exact", "vocab_size", "max_context_tokens", "max_num_seqs", "load", "config_digest", "instance", "max_num_batched_tokens", "kv_cache_tokens", "adapters", "resident", "fallbacks", "holdings", "block_tokens", "original_context_tokens", "kv_folder", "max_loras", "task", "width", "max_image_tokens")
    class FallbacksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_CONTEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_SEQS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    CONFIG_DIGEST_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_BATCHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_FIELD_NUMBER: _ClassVar[int]
    FALLBACKS_FIELD_NUMBER: _ClassVar[int]
    HOLDINGS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ORIGINAL_CONTEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_FOLDER_FIELD_NUMBER: _ClassVar[int]
    MAX_LORAS_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    MAX_IMAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    fingerprint: str
    exact: bool
    vocab_size: int
    max_context_tokens: int
    max_num_seqs: int
    load: Load
    config_digest: str
    instance: str
    max_num_batched_tokens: int
    kv_cache_tokens: int
    adapters: Adapters
    resident: ResidentAdapters
    fallbacks: _containers.ScalarMap[str, str]
    holdings: Holdings
    block_tokens: int
    original_context_tokens: int
    kv_folder: str
    max_loras: int
    task: _inference_pb2.Task
    width: int
    max_image_tokens: int
    def __init__(self, protocol: _Optional[int] = ..., fingerprint: _Optional[str] = ..., exact: bool = ..., vocab_size: _Optional[int] = ..., max_context_tokens: _Optional[int] = ..., max_num_seqs: _Optional[int] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., config_digest: _Optional[str] = ..., instance: _Optional[str] = ..., max_num_batched_tokens: _Optional[int] = ..., kv_cache_tokens: _Optional[int] = ..., adapters: _Optional[_Union[Adapters, _Mapping]] = ..., resident: _Optional[_Union[ResidentAdapters, _Mapping]] = ..., fallbacks: _Optional[_Mapping[str, str]] = ..., holdings: _Optional[_Union[Holdings, _Mapping]] = ..., block_tokens: _Optional[int] = ..., original_context_tokens: _Optional[int] = ..., kv_folder: _Optional[str] = ..., max_loras: _Optional[int] = ..., task: _Optional[_Union[_inference_pb2.Task, str]] = ..., width: _Optional[int] = ..., max_image_tokens: _Optional[int] = ...) -> None: ...

class Holdings(_message.Message):
    __slots__ = ("tiers",)
    class Tier(_message.Message):
        __slots__ = ("added", "removed")
        ADDED_FIELD_NUMBER: _ClassVar[int]
        REMOVED_FIELD_NUMBER: _ClassVar[int]
        added: _containers.RepeatedScalarFieldContainer[int]
        removed: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, added: _Optional[_Iterable[int]] = ..., removed: _Optional[_Iterable[int]] = ...) -> None: ...
    TIERS_FIELD_NUMBER: _ClassVar[int]
    tiers: _containers.RepeatedCompositeFieldContainer[Holdings.Tier]
    def __init__(self, tiers: _Optional[_Iterable[_Union[Holdings.Tier, _Mapping]]] = ...) -> None: ...

class Adapters(_message.Message):
    __slots__ = ("digests", "texts", "failures")
    class DigestsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class TextsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class FailuresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    digests: _containers.ScalarMap[str, str]
    texts: _containers.ScalarMap[str, str]
    failures: _containers.ScalarMap[str, str]
    def __init__(self, digests: _Optional[_Mapping[str, str]] = ..., texts: _Optional[_Mapping[str, str]] = ..., failures: _Optional[_Mapping[str, str]] = ...) -> None: ...

class AdapterText(_message.Message):
    __slots__ = ("digest", "files", "vocab_size")
    class FilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    digest: str
    files: _containers.ScalarMap[str, bytes]
    vocab_size: int
    def __init__(self, digest: _Optional[str] = ..., files: _Optional[_Mapping[str, bytes]] = ..., vocab_size: _Optional[int] = ...) -> None: ...

class ResidentAdapters(_message.Message):
    __slots__ = ("digests",)
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    digests: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, digests: _Optional[_Iterable[str]] = ...) -> None: ...

class Vocabulary(_message.Message):
    __slots__ = ("digest", "tokens", "eos_ids")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    EOS_IDS_FIELD_NUMBER: _ClassVar[int]
    digest: str
    tokens: _containers.RepeatedScalarFieldContainer[bytes]
    eos_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, digest: _Optional[str] = ..., tokens: _Optional[_Iterable[bytes]] = ..., eos_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Submit(_message.Message):
    __slots__ = ("id", "prompt", "output", "max_tokens", "min_tokens", "stop_token_ids", "vocab_size", "seed", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "top_logprobs", "tenant", "weight", "priority", "waited_seconds", "cache_group", "traceparent", "grammar", "scoring", "speculate", "adapter", "pooling", "images")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CACHE_GROUP_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    SCORING_FIELD_NUMBER: _ClassVar[int]
    SPECULATE_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    id: int
    prompt: _containers.RepeatedScalarFieldContainer[int]
    output: _containers.RepeatedScalarFieldContainer[int]
    max_tokens: int
    min_tokens: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    vocab_size: int
    seed: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    top_logprobs: int
    tenant: str
    weight: float
    priority: int
    waited_seconds: float
    cache_group: str
    traceparent: str
    grammar: Grammar
    scoring: _inference_pb2.Scoring
    speculate: bool
    adapter: str
    pooling: Pooling
    images: _containers.RepeatedCompositeFieldContainer[Image]
    def __init__(self, id: _Optional[int] = ..., prompt: _Optional[_Iterable[int]] = ..., output: _Optional[_Iterable[int]] = ..., max_tokens: _Optional[int] = ..., min_tokens: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., vocab_size: _Optional[int] = ..., seed: _Optional[int] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., min_p: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., top_logprobs: _Optional[int] = ..., tenant: _Optional[str] = ..., weight: _Optional[float] = ..., priority: _Optional[int] = ..., waited_seconds: _Optional[float] = ..., cache_group: _Optional[str] = ..., traceparent: _Optional[str] = ..., grammar: _Optional[_Union[Grammar, _Mapping]] = ..., scoring: _Optional[_Union[_inference_pb2.Scoring, _Mapping]] = ..., speculate: bool = ..., adapter: _Optional[str] = ..., pooling: _Optional[_Union[Pooling, _Mapping]] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("hash", "crops", "runs")
    class Crop(_message.Message):
        __slots__ = ("height", "width", "pixels")
        HEIGHT_FIELD_NUMBER: _ClassVar[int]
        WIDTH_FIELD_NUMBER: _ClassVar[int]
        PIXELS_FIELD_NUMBER: _ClassVar[int]
        height: int
        width: int
        pixels: bytes
        def __init__(self, height: _Optional[int] = ..., width: _Optional[int] = ..., pixels: _Optional[bytes] = ...) -> None: ...
    class Run(_message.Message):
        __slots__ = ("start", "length")
        START_FIELD_NUMBER: _ClassVar[int]
        LENGTH_FIELD_NUMBER: _ClassVar[int]
        start: int
        length: int
        def __init__(self, start: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...
    HASH_FIELD_NUMBER: _ClassVar[int]
    CROPS_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    hash: bytes
    crops: _containers.RepeatedCompositeFieldContainer[Image.Crop]
    runs: _containers.RepeatedCompositeFieldContainer[Image.Run]
    def __init__(self, hash: _Optional[bytes] = ..., crops: _Optional[_Iterable[_Union[Image.Crop, _Mapping]]] = ..., runs: _Optional[_Iterable[_Union[Image.Run, _Mapping]]] = ...) -> None: ...

class Pooling(_message.Message):
    __slots__ = ("lengths", "first_segments", "unpooled_tokens")
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    FIRST_SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    UNPOOLED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    first_segments: _containers.RepeatedScalarFieldContainer[int]
    unpooled_tokens: int
    def __init__(self, lengths: _Optional[_Iterable[int]] = ..., first_segments: _Optional[_Iterable[int]] = ..., unpooled_tokens: _Optional[int] = ...) -> None: ...

class Vectors(_message.Message):
    __slots__ = ("id", "indexes", "values")
    ID_FIELD_NUMBER: _ClassVar[int]
    INDEXES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    id: int
    indexes: _containers.RepeatedScalarFieldContainer[int]
    values: bytes
    def __init__(self, id: _Optional[int] = ..., indexes: _Optional[_Iterable[int]] = ..., values: _Optional[bytes] = ...) -> None: ...

class Grammar(_message.Message):
    __slots__ = ("source", "budget", "vocabulary")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    source: str
    budget: ReasoningBudget
    vocabulary: str
    def __init__(self, source: _Optional[str] = ..., budget: _Optional[_Union[ReasoningBudget, _Mapping]] = ..., vocabulary: _Optional[str] = ...) -> None: ...

class ReasoningBudget(_message.Message):
    __slots__ = ("tokens", "opening_tag", "closing_tag", "closing_ids", "free_text_id")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    OPENING_TAG_FIELD_NUMBER: _ClassVar[int]
    CLOSING_TAG_FIELD_NUMBER: _ClassVar[int]
    CLOSING_IDS_FIELD_NUMBER: _ClassVar[int]
    FREE_TEXT_ID_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    opening_tag: bytes
    closing_tag: bytes
    closing_ids: _containers.RepeatedScalarFieldContainer[int]
    free_text_id: int
    def __init__(self, tokens: _Optional[int] = ..., opening_tag: _Optional[bytes] = ..., closing_tag: _Optional[bytes] = ..., closing_ids: _Optional[_Iterable[int]] = ..., free_text_id: _Optional[int] = ...) -> None: ...

class Iteration(_message.Message):
    __slots__ = ("load", "seconds", "started", "cached_tokens", "ids", "indexes", "tokens", "logprobs", "preempted", "failures", "scores", "vectors", "adapters", "resident", "holdings", "text")
    class LogprobsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Logprobs
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Logprobs, _Mapping]] = ...) -> None: ...
    LOAD_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    INDEXES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PREEMPTED_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    VECTORS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_FIELD_NUMBER: _ClassVar[int]
    HOLDINGS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    load: Load
    seconds: float
    started: _containers.RepeatedScalarFieldContainer[int]
    cached_tokens: _containers.RepeatedScalarFieldContainer[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    indexes: _containers.RepeatedScalarFieldContainer[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.MessageMap[int, Logprobs]
    preempted: _containers.RepeatedScalarFieldContainer[int]
    failures: _containers.RepeatedCompositeFieldContainer[Failure]
    scores: _containers.RepeatedCompositeFieldContainer[Scores]
    vectors: _containers.RepeatedCompositeFieldContainer[Vectors]
    adapters: Adapters
    resident: ResidentAdapters
    holdings: Holdings
    text: AdapterText
    def __init__(self, load: _Optional[_Union[Load, _Mapping]] = ..., seconds: _Optional[float] = ..., started: _Optional[_Iterable[int]] = ..., cached_tokens: _Optional[_Iterable[int]] = ..., ids: _Optional[_Iterable[int]] = ..., indexes: _Optional[_Iterable[int]] = ..., tokens: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Mapping[int, Logprobs]] = ..., preempted: _Optional[_Iterable[int]] = ..., failures: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ..., scores: _Optional[_Iterable[_Union[Scores, _Mapping]]] = ..., vectors: _Optional[_Iterable[_Union[Vectors, _Mapping]]] = ..., adapters: _Optional[_Union[Adapters, _Mapping]] = ..., resident: _Optional[_Union[ResidentAdapters, _Mapping]] = ..., holdings: _Optional[_Union[Holdings, _Mapping]] = ..., text: _Optional[_Union[AdapterText, _Mapping]] = ...) -> None: ...

class Scores(_message.Message):
    __slots__ = ("id", "start", "logprobs", "top_ids", "top_logprobs")
    ID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOP_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    id: int
    start: int
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    top_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, id: _Optional[int] = ..., start: _Optional[int] = ..., logprobs: _Optional[_Iterable[float]] = ..., top_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("logprob", "top_ids", "top_logprobs")
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    logprob: float
    top_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, logprob: _Optional[float] = ..., top_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("id", "kind", "message")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        INTERNAL: _ClassVar[Failure.Kind]
        INVALID: _ClassVar[Failure.Kind]
        OVERLOADED: _ClassVar[Failure.Kind]
        NO_ADAPTER: _ClassVar[Failure.Kind]
    INTERNAL: Failure.Kind
    INVALID: Failure.Kind
    OVERLOADED: Failure.Kind
    NO_ADAPTER: Failure.Kind
    ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    id: int
    kind: Failure.Kind
    message: str
    def __init__(self, id: _Optional[int] = ..., kind: _Optional[_Union[Failure.Kind, str]] = ..., message: _Optional[str] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("running", "waiting", "queued_tokens", "kv_usage", "received", "draining", "overdue", "totals", "computed_tokens", "memory_used", "memory_limit", "routers", "loaded_tokens", "images")
    class LoadedTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    QUEUED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_USAGE_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    OVERDUE_FIELD_NUMBER: _ClassVar[int]
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    ROUTERS_FIELD_NUMBER: _ClassVar[int]
    LOADED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    running: int
    waiting: int
    queued_tokens: int
    kv_usage: float
    received: int
    draining: bool
    overdue: bool
    totals: _inference_pb2.Totals
    computed_tokens: int
    memory_used: int
    memory_limit: int
    routers: int
    loaded_tokens: _containers.ScalarMap[str, int]
    images: ImageTotals
    def __init__(self, running: _Optional[int] = ..., waiting: _Optional[int] = ..., queued_tokens: _Optional[int] = ..., kv_usage: _Optional[float] = ..., received: _Optional[int] = ..., draining: bool = ..., overdue: bool = ..., totals: _Optional[_Union[_inference_pb2.Totals, _Mapping]] = ..., computed_tokens: _Optional[int] = ..., memory_used: _Optional[int] = ..., memory_limit: _Optional[int] = ..., routers: _Optional[int] = ..., loaded_tokens: _Optional[_Mapping[str, int]] = ..., images: _Optional[_Union[ImageTotals, _Mapping]] = ...) -> None: ...

class ImageTotals(_message.Message):
    __slots__ = ("encoded", "cache_hits", "cache_usage")
    ENCODED_FIELD_NUMBER: _ClassVar[int]
    CACHE_HITS_FIELD_NUMBER: _ClassVar[int]
    CACHE_USAGE_FIELD_NUMBER: _ClassVar[int]
    encoded: int
    cache_hits: int
    cache_usage: float
    def __init__(self, encoded: _Optional[int] = ..., cache_hits: _Optional[int] = ..., cache_usage: _Optional[float] = ...) -> None: ...
