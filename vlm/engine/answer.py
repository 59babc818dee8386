"""Builds one reply from the worker's progress."""

from vlm.engine.intake import Job
from vlm.engine.reply import Delta, Reply, TokenLogprob, Usage
from vlm.engine.text import TextStream
from vlm.errors import EngineError
from vlm.processors.tokenizer import Tokenizer
from vlm.step import Logprobs, Progress


class Answer:
    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        self._job, self._tokenizer = job, tokenizer
        self._hidden = tokenizer.special_ids | job.sampling.stop_ids
        self._stream = TextStream(job.stops, job.trim)
        self._pieces: list[str] = []
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprob] | None = None if job.sampling.logprobs is None else []

    def extend(self, steps: list[Progress]) -> Delta:
        """Call it no more once a delta has the reply."""
        first, reply = len(self._tokens), None
        for step in steps:
            if step.error:
                raise EngineError(step.error)
            if reason := self._take(step):
                usage = Usage(len(self._job.prompt), len(self._tokens), step.cached_tokens)
                text = "".join(self._pieces)
                reply = Reply(text, self._tokens, self._logprobs, reason, usage, self._job.media)
                break
        logprobs = self._logprobs and self._logprobs[first:]
        return Delta("".join(self._pieces[first:]), self._tokens[first:], logprobs, reply)

    def _take(self, step: Progress) -> str | None:
        """Adds one piece of text for each token. Returns why the reply ends, if it does."""
        for i, token in enumerate(step.tokens):
            self._tokens.append(token)
            if self._logprobs is not None and step.logprobs:
                self._logprobs.append(self._scored(token, step.logprobs[i]))
            piece = b"" if token in self._hidden else self._tokenizer.token_bytes(token)
            last = step.finish_reason is not None and i == len(step.tokens) - 1
            self._pieces.append(self._stream.feed(piece, last))
            if self._stream.stopped:
                return "stop"
        return step.finish_reason

    def _scored(self, token: int, scores: Logprobs) -> TokenLogprob:
        raw = self._tokenizer.token_bytes(token)
        rivals = [self._scored(rival, Logprobs(score, [])) for rival, score in scores.top]
        return TokenLogprob(token, raw.decode(errors="replace"), raw, scores.chosen, rivals)
