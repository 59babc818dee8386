"""What callers get back."""

from dataclasses import dataclass

from vlm.inputs import SeenMedia


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int  # with the media's
    completion_tokens: int
    cached_tokens: int  # of the prompt's, those that were not computed again


@dataclass(frozen=True)
class TokenLogprob:
    """Taken before temperature, bias and penalties."""

    token_id: int
    token: str
    bytes: bytes  # exact even where the token is only a part of a character
    logprob: float
    top_logprobs: "list[TokenLogprob]"


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]  # with the end token, if the model wrote one
    logprobs: list[TokenLogprob] | None
    finish_reason: str
    usage: Usage
    media: list[SeenMedia]


@dataclass(frozen=True)
class Delta:
    """What is new since the last one. Only a stream's last delta has the `reply`."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None = None
    reply: Reply | None = None
