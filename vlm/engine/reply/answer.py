"""Builds one reply from the worker's progress."""

from itertools import groupby

from vlm.engine.reply.channels import ChannelParser
from vlm.engine.reply.parser import ReplyParser
from vlm.engine.reply.regions import find_regions
from vlm.engine.reply.scores import spelled
from vlm.engine.reply.text import LoopWatch, TextStream
from vlm.engine.reply.types import Delta, Reply, TokenLogprob, ToolCallDelta, Usage
from vlm.engine.request.intake import Job
from vlm.processors.prompt.tokenizer import Tokenizer
from vlm.step import Progress


class Answer:
    """One reply in the making: it decodes tokens, parses them, and finds stops in the answer."""

    def __init__(self, job: Job, tokenizer: Tokenizer, index: int = 0) -> None:
        self._job, self._tokenizer, self._index = job, tokenizer, index
        self._characters, form = TextStream((), job.trim), job.form
        self._parser = ChannelParser(form, form.channels) if form.channels else ReplyParser(form)
        self._stops = TextStream(job.stops, trim=False, keep_stop=job.keep_stop)
        self._watch = None if job.repetition is None else LoopWatch(job.repetition)
        self._call_deltas: list[ToolCallDelta] = []  # since the last Delta
        self._texts: list[str] = []  # these three have an entry for each token
        self._thoughts: list[str] = []
        self.tokens: list[int] = []
        self._thought_tokens = 0
        self._logprobs: list[TokenLogprob] | None = None if job.sampling.logprobs is None else []

    def extend(self, steps: list[Progress]) -> Delta:
        """Takes the worker's progress. Call it no more once a delta has the reply."""
        first, calls, reply = len(self.tokens), len(self._parser.calls), None
        self._call_deltas = []
        for step in steps:
            if reason := self._take(step):
                reply = self._reply(reason, step.cached_tokens)
                break
        return Delta(
            "".join(self._texts[first:]),
            self.tokens[first:],
            self._logprobs and self._logprobs[first:],
            reply,
            "".join(self._thoughts[first:]),
            tuple(self._parser.calls[calls:]),
            self._index,
            _joined(self._call_deltas),
        )

    def _take(self, step: Progress) -> str | None:
        """Returns why the reply ends, if it does."""
        parser, job = self._parser, self._job
        for i, token in enumerate(step.tokens):
            self.tokens.append(token)
            if self._logprobs is not None and step.logprobs:
                self._logprobs.append(spelled(self._tokenizer, token, step.logprobs[i]))
            reason: str | None = step.finish_reason if i == len(step.tokens) - 1 else None
            if self._watch and self._watch.loops(token) and reason != "stop":
                reason = "repetition"
            last, was_thinking = reason is not None, parser.thinking
            parsed = parser.feed(self._characters.feed(self._piece(token), last), last)
            if was_thinking or parser.thinking:
                self._thought_tokens = len(self.tokens)
            if parser.done:
                reason = "stop"
            text = parsed.answer
            self._call_deltas += parsed.calls
            self._thoughts.append(parsed.thinking)
            if job.stops:
                may_stop = len(self.tokens) > job.sampling.min_tokens
                text = self._stops.feed(text.encode(), bool(reason), may_stop)
            self._texts.append(text)
            if reason or self._stops.stopped:
                return "stop" if self._stops.stopped else reason
        return None

    def _piece(self, token: int) -> bytes:
        """Returns what a token adds to the text that is parsed."""
        job, tokenizer = self._job, self._tokenizer
        raw = tokenizer.token_bytes(token)
        if token in job.sampling.stop_ids and not job.keep_stop:
            return b""
        if token not in tokenizer.special_ids or job.keep_special:
            return raw
        # A grammar counts a marker as its characters wherever it stands, so the parser must too.
        read = token in tokenizer.marker_ids and (
            job.sampling.grammar or self._parser.awaits(raw.decode())
        )
        return raw if read else b""

    def _reply(self, reason: str, cached_tokens: int) -> Reply:
        job, calls, regions = self._job, self._parser.calls, []
        if job.coordinates:
            # From the tokens, since hidden ones mark the labels of some families.
            pieces = map(self._tokenizer.token_bytes, self.tokens[self._thought_tokens :])
            regions = find_regions(
                b"".join(pieces).decode(errors="replace"), job.media, job.coordinates
            )
        stop_token = self.tokens[-1] if job.stop_ids.intersection(self.tokens[-1:]) else None
        return Reply(
            "".join(self._texts),
            self.tokens,
            self._logprobs,
            "tool_calls" if calls and reason == "stop" else reason,
            Usage(len(job.prompt), len(self.tokens), cached_tokens, self._thought_tokens),
            job.media,
            "".join(self._thoughts),
            calls,
            regions,
            stop_reason=self._stops.stopped or stop_token,
            truncated_messages=job.truncated,
        )


def _joined(deltas: list[ToolCallDelta]) -> tuple[ToolCallDelta, ...]:
    """Returns one delta for each call."""
    return tuple(
        ToolCallDelta(*call, "".join(each.arguments for each in run))
        for call, run in groupby(deltas, lambda delta: (delta.id, delta.name))
    )
