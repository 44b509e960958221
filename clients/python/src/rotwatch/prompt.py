"""A prompt and its token counts, in no framework's terms."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

Json = dict[str, Any]


@dataclass(frozen=True)
class Part:
    """One piece of a prompt. Each turn of the model needs a `reply`, even if it has no text.

    A `result` also names its `tool`, and has the `call_id` and `arguments` of the call that it answers.
    """

    kind: Literal["system", "tools", "user", "reply", "result"]
    text: str
    tool: str = ""
    call_id: str = ""
    arguments: object = None
    error: bool = False

    @property
    def is_fixed(self) -> bool:
        return self.kind in ("system", "tools")

    @property
    def tokens(self) -> int:
        """The daemon's own first estimate."""
        return len(self.text.encode(errors="replace")) // 4


@dataclass(frozen=True)
class Usage:
    """`input_tokens` is the whole prompt, cached part included. The writes include those kept for an hour."""

    input_tokens: int
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cache_write_1h_tokens: int = 0


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def digest(*texts: str) -> str:
    return hashlib.blake2b("\0".join(texts).encode(errors="replace"), digest_size=8).hexdigest()


def by_chunk_id(parts: Iterable[Part]) -> dict[str, Part]:
    """Names parts by their content, since many messages have no id and ids like `call_0` repeat."""
    copies: Counter[str] = Counter()
    named = {}
    for part in parts:
        name = digest(part.kind, part.tool, part.call_id, as_text(part.arguments), part.text)
        copies[name] += 1
        named[name if copies[name] == 1 else f"{name}-{copies[name]}"] = part
    return named


def prefixes(parts: dict[str, Part]) -> list[str]:
    """A fingerprint of each beginning of a prompt. Instructions are left out, since they may change."""
    chain = [""]
    for chunk_id, part in parts.items():
        if not part.is_fixed:
            chain.append(digest(chain[-1], chunk_id))
    return chain
