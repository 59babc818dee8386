"""Reads Kimi's and the first Qwen's tokenizers, without the code that ships beside their ranks."""

import base64
import re
import unicodedata
from collections.abc import Mapping
from itertools import pairwise

from vlm.checkpoint import Checkpoint, Json
from vlm.errors import LoadError
from vlm.processors.prompt.tokenizer import Tokenizer
from vlm.processors.prompt.tokenizer_files import QWEN_PATTERN
from vlm.processors.syntax.types import PLAIN, ReplySyntax

_RESERVED = 256  # special ids follow the ranks; the tokenizer's config names a few of them

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)

# tiktoken's matcher overflows its stack on a very long run of spaces or of anything else.
_LONGEST_RUN = 25_000
_RUN = re.compile(r"\s+|\S+")


class TiktokenTokenizer(Tokenizer):
    """A byte-level BPE in tiktoken's format. Every added token of its config is a control."""

    _file, _pattern = "tiktoken.model", PATTERN

    def __init__(
        self, checkpoint: Checkpoint, syntax: ReplySyntax = PLAIN, template: str = ""
    ) -> None:
        import tiktoken

        path = checkpoint.folder / self._file
        try:
            ranks = self._ranks(checkpoint)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise LoadError(f"cannot read {path}: {error}") from None
        self._bytes = {rank: token for token, rank in ranks.items()}
        if len(self._bytes) != len(ranks) or any(bytes([i]) not in ranks for i in range(256)):
            raise LoadError(f"{path} is damaged: it repeats a rank, or lacks a single byte")
        self._inner = tiktoken.Encoding(
            path.name, pat_str=self._pattern, mergeable_ranks=ranks, special_tokens={}
        )
        self.size = len(ranks) + _RESERVED
        added = self._added_tokens(checkpoint, len(ranks))
        if not added:
            raise LoadError(f"the tokenizer_config.json in {checkpoint.folder} names no tokens")
        self.controls: Mapping[str, int] = {token["content"]: int(i) for i, token in added.items()}
        self.special_ids = frozenset(int(i) for i, token in added.items() if token.get("special"))
        markers = syntax.markers
        self.marker_ids = self.special_ids & {i for x, i in self.controls.items() if x in markers}
        self._bytes |= {i: name.encode() for name, i in self.controls.items()}
        self.size = max(self.size, max(self._bytes) + 1)

    def encode(self, text: str) -> list[int]:
        runs = _RUN.finditer(text) if len(text) > _LONGEST_RUN else ()
        cuts = [i for run in runs for i in range(*run.span(), _LONGEST_RUN)[1:]]
        pieces = (text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
        return [token for piece in pieces for token in self._inner.encode_ordinary(piece)]

    def token_bytes(self, token: int) -> bytes:
        return self._bytes.get(token, b"")

    def _ranks(self, checkpoint: Checkpoint) -> dict[bytes, int]:
        content = (checkpoint.folder / self._file).read_bytes()
        lines = map(bytes.split, filter(None, content.splitlines()))
        return {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}

    def _added_tokens(self, checkpoint: Checkpoint, first: int) -> Json:
        return dict(checkpoint.tokenizer_config.get("added_tokens_decoder", {}))


class QwenTiktokenTokenizer(TiktokenTokenizer):
    """The first Qwen's tokenizer, whose special tokens no file lists."""

    _file, _pattern = "qwen.tiktoken", QWEN_PATTERN

    def encode(self, text: str) -> list[int]:
        return super().encode(unicodedata.normalize("NFC", text))

    def _added_tokens(self, checkpoint: Checkpoint, first: int) -> Json:
        names = enumerate(["<|endoftext|>", "<|im_start|>", "<|im_end|>"], first)
        return {str(i): {"content": name, "special": True} for i, name in names}
