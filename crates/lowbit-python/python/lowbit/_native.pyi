from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypeAlias, TypedDict, final

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import NotRequired, Unpack

_Path: TypeAlias = str | PathLike[str]
_FloatArray: TypeAlias = NDArray[np.float32]
_Format: TypeAlias = Literal["nvfp4", "nf3", "int8", "hybrid"]
_Device: TypeAlias = Literal["cpu", "gpu"]
_Messages: TypeAlias = Sequence[Mapping[str, Any]]
_Prompt: TypeAlias = str | Sequence[int] | _Messages

class _Settings(TypedDict, total=False):
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    top_h: float | None
    epsilon_cutoff: float | None
    eta_cutoff: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_last_n: int | None
    bad_words: Sequence[str]
    allowed_token_ids: Sequence[int] | None
    logit_bias: Mapping[int, float]
    seed: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    schema: Mapping[str, Any] | None

class _ChatSettings(_Settings, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None
    reasoning_budget: int | None
    chat_template_kwargs: Mapping[str, Any] | None

class _Function(TypedDict):
    name: str
    arguments: str

class _ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: _Function

class _Response(TypedDict):
    role: Literal["assistant"]
    content: str
    reasoning_content: str | None
    tool_calls: list[_ToolCall]

class _SearchResult(TypedDict):
    index: int
    text: str | None
    direction: int
    score: float
    file: NotRequired[str]

__version__: str

class Error(Exception): ...

@final
class Model:
    def __new__(
        cls,
        model: _Path,
        *,
        lora: _Path | None = None,
        quant: _Format | None = None,
        calibrate: _Path | None = None,
        draft: _Path | None = None,
        device: _Device = "cpu",
        threads: int | None = None,
        precise: bool = False,
        kv_cache: Literal["auto", "8bit", "16bit"] = "auto",
    ) -> Model: ...
    def generate(self, text: str | Sequence[int], **settings: Unpack[_Settings]) -> str: ...
    def chat(self, messages: str | _Messages, **settings: Unpack[_ChatSettings]) -> str: ...
    def respond(self, messages: str | _Messages, **settings: Unpack[_ChatSettings]) -> _Response: ...
    def stream(self, prompt: _Prompt, **settings: Unpack[_ChatSettings]) -> Stream: ...
    def batch(self, prompts: Sequence[_Prompt], **settings: Unpack[_ChatSettings]) -> list[str]: ...
    def encode(self, prompt: _Prompt, **settings: Unpack[_ChatSettings]) -> list[int]: ...
    def decode(self, ids: Sequence[int] | NDArray[np.integer[Any]]) -> str: ...
    def logits(self, ids: Sequence[int] | NDArray[np.integer[Any]]) -> _FloatArray: ...

@final
class Stream:
    def __iter__(self) -> Stream: ...
    def __next__(self) -> str: ...
    @property
    def finish_reason(self) -> Literal["stop", "length", "tool_calls"] | None: ...
    @property
    def message(self) -> _Response: ...

@final
class Encoder:
    def __new__(
        cls, model: _Path = ..., *, device: _Device = "cpu", threads: int | None = None, precise: bool = False
    ) -> Encoder: ...
    def embed(self, texts: Sequence[str]) -> _FloatArray: ...

@final
class Search:
    def __new__(cls, folder: _Path, *, threads: int | None = None, precise: bool = False) -> Search: ...
    def search(
        self, query: str | ArrayLike, k: int = 10, method: Literal["fanout", "nearest", "mmr"] | None = None
    ) -> list[_SearchResult]: ...

@final
class Fanout:
    def __new__(
        cls, path: _Path, *, seed: int = 0, device: _Device = "cpu", threads: int | None = None, precise: bool = False
    ) -> Fanout: ...
    def run(self, queries: ArrayLike) -> _FloatArray: ...

@final
class Bit1:
    def __new__(cls, path: _Path, *, threads: int | None = None) -> Bit1: ...
    def generate(self, prompt: bytes, **settings: Unpack[_Settings]) -> bytes: ...
    def bits_per_byte(self, text: bytes) -> float: ...

@final
class Splats:
    def arrays(self) -> dict[str, _FloatArray]: ...
    def save(self, path: _Path, *, force: bool = False) -> None: ...
    def save_preview(self, path: _Path, *, force: bool = False) -> None: ...

def quantize(
    model: _Path,
    output: _Path,
    *,
    lora: _Path | None = None,
    format: _Format | None = None,
    calibrate: _Path | None = None,
    bits: float | None = None,
    threads: int | None = None,
) -> dict[str, float]: ...
def splat(
    photo: _Path,
    *,
    model: _Path = ...,
    steps: int | None = None,
    gaussians: int | None = None,
    margin: float | None = None,
    seed: int | None = None,
    device: _Device = "cpu",
    threads: int | None = None,
    precise: bool = False,
) -> Splats: ...
def run_command(arguments: Sequence[str]) -> int: ...
