"""Text to token ids and back, keeping control tokens apart from text."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Protocol

import tokenizers

from vlm.checkpoint import Checkpoint
from vlm.errors import LoadError

# Added tokens such as <tool_call> steer a model even where they are not flagged as special.
_LOOKS_LIKE_CONTROL = re.compile(r"[<\[].+[>\]]")


class Tokenizer(Protocol):
    size: int
    controls: Mapping[str, int]  # the tokens that only a template may emit
    special_ids: frozenset[int]  # the controls that a reply does not show

    def encode(self, text: str) -> list[int]:
        """As plain text: the result holds no control token."""

    def token_bytes(self, token: int) -> bytes:
        """Perhaps only a part of a character. Empty for an id that has no token."""


class JsonTokenizer:
    """A checkpoint's tokenizer.json."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        path = checkpoint.folder / "tokenizer.json"
        try:
            self._inner = inner = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise LoadError(f"cannot read {path}: {error}") from None
        inner.no_truncation()
        inner.no_padding()
        added = inner.get_added_tokens_decoder()
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        self.controls: Mapping[str, int] = {
            token.content: i
            for i, token in added.items()
            if token.special or _LOOKS_LIKE_CONTROL.fullmatch(token.content)
        }
        inner.add_special_tokens(list(self.controls))
        inner.encode_special_tokens = True  # which means: as their characters
        self.size: int = inner.get_vocab_size()
        self._added = {i: token.content.encode() for i, token in added.items()}
        self._byte_level = "ByteLevel" in repr(inner.decoder)

    def encode(self, text: str) -> list[int]:
        if len(text) < 4096:
            return list(self._inner.encode(text, add_special_tokens=False).ids)
        # Only the batch form lets other threads run meanwhile.
        return list(self._inner.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def token_bytes(self, token: int) -> bytes:
        if token in self._added:
            return bytes(self._added[token])
        piece: str = self._inner.id_to_token(token) or ""
        if self._byte_level:
            return piece.translate(_byte_alphabet()).encode("latin-1", "replace")
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()


def unprintable(tokenizer: Tokenizer, vocab_size: int) -> list[int]:
    """The ids that do not show as whole, visible text."""
    texts = (tokenizer.token_bytes(i).decode(errors="replace") for i in range(vocab_size))
    hidden = [i for i, text in enumerate(texts) if not text.strip() or "\ufffd" in text]
    return hidden + list(tokenizer.special_ids)


@cache
def _byte_alphabet() -> dict[int, int]:
    """Byte-level vocabularies spell the bytes that are not visible with characters from 256 up."""
    invisible = [*range(33), *range(127, 161), 173]
    return {256 + rank: byte for rank, byte in enumerate(invisible)}
