"""Resolves a request's sampling options against the checkpoint's defaults."""

import secrets
from typing import Any

from vlm.checkpoint import Json
from vlm.engine.request.options import NgramOptions, SamplingOptions
from vlm.errors import InvalidInput
from vlm.inputs import NgramBan, Sampling

_GREEDY_BELOW = 1e-5  # Qwen2.5-VL's default temperature of 1e-6 means greedy


class SamplingDefaults:
    """A checkpoint's `generation_config.json`, for what a request leaves unsaid."""

    def __init__(
        self,
        generation_config: Json,
        eos_ids: frozenset[int],
        vocab_size: int,
        ban: NgramBan | None = None,
    ) -> None:
        """`ban` is the family's own, which a request may change."""
        self._ban = ban or NgramBan(0, 100)
        self._eos_ids, self._vocab_size = eos_ids, vocab_size
        names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        self._defaults = {"temperature": 1.0, "top_p": 1.0, "repetition_penalty": 1.0}
        self._defaults |= {n: v for n in names if (v := generation_config.get(n)) is not None}
        if not generation_config.get("do_sample"):
            self._defaults["temperature"] = 0.0

    @property
    def has_end_token(self) -> bool:
        """Whether the model can write a token that ends its reply."""
        return any(0 <= token < self._vocab_size for token in self._eos_ids)

    def resolve(self, options: SamplingOptions, max_tokens: int) -> Sampling:
        """Returns what the worker samples with. `options` has no None in it."""
        given: dict[str, Any] = {**self._defaults, **options}
        top_k = min(max(given.get("top_k", 0), 0), self._vocab_size)
        greedy = given["temperature"] < _GREEDY_BELOW or top_k == 1 or given["top_p"] < 1e-9
        stop_ids = {self._token(t, "stop_token_ids") for t in given.get("stop_token_ids", ())}
        biases = given.get("logit_bias", {}).items()
        if given.get("min_tokens", 0) > max_tokens:
            problem = f"it is over the {max_tokens} tokens that max_tokens and the context allow"
            raise InvalidInput.at(("min_tokens",), problem)
        return Sampling(
            max_tokens=max_tokens,
            stop_ids=(frozenset() if given.get("ignore_eos") else self._eos_ids) | stop_ids,
            temperature=0.0 if greedy else given["temperature"],
            top_p=given["top_p"],
            top_k=top_k,
            min_p=given.get("min_p", 0.0),
            seed=given.get("seed", secrets.randbits(63)),
            repetition_penalty=given["repetition_penalty"],
            presence_penalty=given.get("presence_penalty", 0.0),
            frequency_penalty=given.get("frequency_penalty", 0.0),
            logit_bias=tuple((self._token(token, "logit_bias"), bias) for token, bias in biases),
            logprobs=given.get("top_logprobs", 0) if given.get("logprobs") else None,
            prompt_logprobs=given.get("prompt_logprobs"),
            min_tokens=given.get("min_tokens", 0),
            ngram_ban=self._ngram_ban(given.get("vllm_xargs", {})),
        )

    def _ngram_ban(self, given: NgramOptions) -> NgramBan | None:
        size, spared = given.get("ngram_size"), given.get("whitelist_token_ids")
        if size is None and given and not self._ban.size:
            raise InvalidInput.at(("vllm_xargs",), "it needs ngram_size")
        size = self._ban.size if size is None else size
        if size > (window := given.get("window_size") or self._ban.window):
            raise InvalidInput.at(("vllm_xargs",), f"ngram_size is over window_size, {window}")
        ids = [
            self._token(x, "vllm_xargs") for x in (self._ban.spared if spared is None else spared)
        ]
        return NgramBan(size, window, tuple(ids)) if size else None

    def _token(self, key: int | str, field: str) -> int:
        text = str(key)
        if not (text.isdecimal() and len(text) < 10 and int(text) < self._vocab_size):
            problem = f"{text[:40]!r} is not a token id from 0 to {self._vocab_size - 1}"
            raise InvalidInput.at((field,), problem)
        return int(text)
