"""Errors in OpenAI's shape."""

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from vlm import EngineError, InvalidInput


class UnknownModel(InvalidInput):
    pass


def describe(error: Exception) -> tuple[int, dict[str, object]]:
    """The status and the body."""
    status, message, param, code = 500, "an internal error; the log has the details", None, None
    if isinstance(error, UnknownModel):
        status, message, param, code = 404, str(error), error.param, "model_not_found"
    elif isinstance(error, InvalidInput):
        status, message, param = 400, str(error), error.param
    elif isinstance(error, EngineError):
        status, message = 503, str(error)
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def json_response(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def handle_errors(app: FastAPI) -> None:
    async def respond(_: Request, error: Exception) -> Response:
        status, body = describe(error)
        return json_response(body, status)

    for kind in (InvalidInput, EngineError, HTTPException, Exception):
        app.add_exception_handler(kind, respond)
