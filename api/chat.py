"""POST /v1/chat/completions."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, TypedDict

import msgspec
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from vlm import EngineError, InvalidInput, Reply
from vlm.engine.engine import Engine
from vlm.engine.intake import Job
from vlm.engine.reply import TokenLogprob
from vlm.validate import validate
from vlm_api.errors import UnknownModel, describe, json_response

Json = dict[str, Any]


class StreamOptions(TypedDict, total=False):
    include_usage: bool


class Envelope(TypedDict, total=False):
    """The fields that are about the exchange. All others are options of `VLM.chat`."""

    model: str
    messages: Any
    stream: bool
    stream_options: StreamOptions
    user: str


async def chat_completions(engine: Engine, request: Request) -> Response:
    try:
        options = msgspec.json.decode(await request.body(), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise InvalidInput(f"the body is not a JSON object: {error}") from None
    envelope = validate(
        {name: options.pop(name, None) for name in Envelope.__annotations__}, Envelope
    )
    name = engine.loaded.name
    if envelope.get("model", name) != name:
        raise UnknownModel(f"this server has {name!r}, not {envelope['model'][:200]!r}", "model")
    job = await engine.prepare(envelope.get("messages"), options)
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
    if envelope.get("stream"):
        usage = envelope.get("stream_options", StreamOptions()).get("include_usage", False)
        return StreamingResponse(_events(engine, job, head, usage), media_type="text/event-stream")

    # All that can still come from the client is word that it has gone.
    answer, gone = (
        asyncio.create_task(engine.complete(job)),
        asyncio.ensure_future(request.receive()),
    )
    try:
        await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        return json_response(_completion(answer.result(), head)) if answer.done() else Response()
    finally:
        answer.cancel()
        gone.cancel()


def _completion(reply: Reply, head: Json) -> Json:
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": reply.text, "refusal": None},
        "logprobs": _logprobs(reply.logprobs),
        "finish_reason": reply.finish_reason,
    }
    rest = {"choices": [choice], "usage": _usage(reply), "media": reply.media}
    return head | {"object": "chat.completion"} | rest


async def _events(engine: Engine, job: Job, head: Json, usage: bool) -> AsyncGenerator[bytes, None]:
    head = head | {"object": "chat.completion.chunk"}
    role = {"role": "assistant"}
    try:
        async with aclosing(engine.generate(job)) as deltas:
            async for delta in deltas:
                reply = delta.reply
                if not (delta.text or delta.logprobs or reply):
                    continue
                choice = {
                    "index": 0,
                    "delta": role | {"content": delta.text},
                    "logprobs": _logprobs(delta.logprobs),
                    "finish_reason": reply and reply.finish_reason,
                }
                chunk, role = head | {"choices": [choice]}, {}
                if reply and usage:
                    yield _event(chunk)
                    chunk = head | {"choices": [], "usage": _usage(reply)}
                yield _event(chunk | {"media": reply.media} if reply else chunk)
    except EngineError as error:
        yield _event(describe(error)[1])
    yield b"data: [DONE]\n\n"


def _event(body: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)


def _usage(reply: Reply) -> Json:
    usage = reply.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _logprobs(scores: list[TokenLogprob] | None) -> Json | None:
    def entry(score: TokenLogprob) -> Json:
        # JSON has no -inf; OpenAI writes -9999 for a token that is out of the question.
        return {
            "token": score.token,
            "logprob": max(score.logprob, -9999.0),
            "bytes": [*score.bytes],
        }

    if scores is None:
        return None
    content = [entry(s) | {"top_logprobs": [*map(entry, s.top_logprobs)]} for s in scores]
    return {"content": content, "refusal": None}
