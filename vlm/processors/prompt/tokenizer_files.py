"""Opens a checkpoint's tokenizer: its tokenizer.json, or else the files of a "slow" tokenizer."""

from collections.abc import Iterator
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from vlm.checkpoint import Checkpoint, Json
from vlm.errors import LoadError

# vocab.json does not say how text is split before the merges; its `tokenizer_class` does.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[LETTER]+|\p{N}| ?[^\sLETTER\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PATTERN = _WORDS.replace("LETTER", r"\p{L}")
_SPLIT_PATTERNS = {
    "GPT2Tokenizer": None,  # the pattern that is built into ByteLevel
    "Qwen2Tokenizer": QWEN_PATTERN,
    "Qwen3_5Tokenizer": _WORDS.replace("LETTER", r"\p{L}\p{M}"),
}


def open_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """The tokenizer, with every added token that the checkpoint's other files list."""
    readers = {"tokenizer.json": _whole, "vocab.json": _byte_level, "tokenizer.model": _pieces}
    path = next(filter(Path.exists, map(checkpoint.path, readers)), None)
    if path is None:
        raise LoadError(
            f"{checkpoint.folder} has no tokenizer.json, nor a vocab.json or a tokenizer.model"
        )
    try:
        tokenizer = readers[path.name](path, checkpoint.tokenizer_config)
    except Exception as error:  # the libraries raise nothing narrower
        raise LoadError(f"cannot read {path}: {error}") from None
    listed = checkpoint.tokenizer_config.get("added_tokens_decoder") or {}
    if not listed and path.name != "tokenizer.json":
        listed = _older_added_tokens(checkpoint, tokenizer)
    _add_tokens(tokenizer, listed, checkpoint.folder)
    return tokenizer


def named_tokens(config: Json) -> Iterator[str]:
    """The tokens to which a tokenizer's config gives a role, such as `eos_token`."""
    for key, value in config.items():
        if key.endswith(("_token", "_special_tokens")):
            if isinstance(value, dict) and "content" not in value:
                value = list(value.values())
            for token in value if isinstance(value, list) else [value]:
                if isinstance(token, str | dict):
                    yield token["content"] if isinstance(token, dict) else token


def _whole(path: Path, config: Json) -> Tokenizer:
    return Tokenizer.from_file(str(path))


def _byte_level(path: Path, config: Json) -> Tokenizer:
    """Byte-level BPE, from vocab.json and merges.txt."""
    kind = str(config.get("tokenizer_class")).removesuffix("Fast")
    if kind not in _SPLIT_PATTERNS:
        raise ValueError(f"its tokenizer_class is {kind}, not one of {', '.join(_SPLIT_PATTERNS)}")
    if not (merges := path.with_name("merges.txt")).exists():
        raise ValueError("it has no merges.txt beside it")
    tokenizer = Tokenizer(BPE.from_file(str(path), str(merges)))
    pattern = config.get("pretokenize_regex") or _SPLIT_PATTERNS[kind]
    to_bytes = pre_tokenizers.ByteLevel(bool(config.get("add_prefix_space")), use_regex=not pattern)
    tokenizer.pre_tokenizer, tokenizer.decoder = to_bytes, decoders.ByteLevel()
    if pattern:
        words = pre_tokenizers.Split(Regex(pattern), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _pieces(path: Path, config: Json) -> Tokenizer:
    """SentencePiece's BPE, which joins the two neighbours that make the best-scored piece."""
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_file=str(path))
    vocab = {model.id_to_piece(i): i for i in range(model.vocab_size())}
    reserved = [p for p, i in vocab.items() if model.is_control(i) or model.is_unknown(i)]
    merges = [
        (piece[:at], piece[at:])
        for piece in sorted(vocab, key=lambda piece: -model.get_score(vocab[piece]))
        for at in range(1, len(piece))
        if piece[:at] in vocab and piece[at:] in vocab and piece not in reserved
    ]
    unknown = model.id_to_piece(model.unk_id())
    tokenizer = Tokenizer(BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    spaced = model.encode("a", out_type=str)[0].startswith("▁")
    scheme = "never" if not spaced else "always" if config.get("legacy") else "first"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.add_special_tokens(reserved)
    sample = "What is in these two pictures?\nAnswer briefly:  Ünïcödé, 猫, 2048."
    if tokenizer.encode(sample).ids != model.encode(sample):
        raise ValueError("only plain BPE models are read; save it as a tokenizer.json")
    return tokenizer


def _older_added_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Json:
    """What `added_tokens_decoder` would hold, from the files that came before it."""
    configs = checkpoint.json("special_tokens_map.json"), checkpoint.tokenizer_config
    special = {name for config in configs for name in named_tokens(config)}
    ids = {name: tokenizer.token_to_id(name) for name in special}
    ids |= checkpoint.json("added_tokens.json")
    return {
        str(i): {"content": name, "special": name in special}
        for name, i in ids.items()
        if i is not None
    }


def _add_tokens(tokenizer: Tokenizer, listed: Json, folder: Path) -> None:
    """Even a tokenizer.json may lack some that its config lists."""
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    lacking = sorted((int(i), x) for i, x in listed.items() if x["content"] not in known)
    flags = ("lstrip", "rstrip", "special")
    tokenizer.add_tokens(
        [
            AddedToken(x["content"], **{flag: bool(x.get(flag)) for flag in flags})
            for _, x in lacking
        ]
    )
    for i, token in lacking:
        if tokenizer.token_to_id(token["content"]) != i:
            raise LoadError(
                f"the tokenizer_config.json in {folder} gives {token['content']} the id {i}, "
                "which does not fit the tokenizer's vocabulary"
            )
