"""Serves the model through OpenAI's REST API, under /v1."""

import gc
import logging
import socket
from argparse import ArgumentParser, Namespace
from threading import Thread

import uvicorn

from vlm import LoadError
from vlm.config import engine_config
from vlm.engine.engine import Engine
from vlm_api.app import create_app
from vlm_api.flags import add_client_flags, add_engine_flags, client_policy, engine_options

log = logging.getLogger("vlm")


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    parser.add_argument("--no-ui", action="store_true", help="serve the REST API alone")
    add_engine_flags(parser)
    add_client_flags(parser)


def run(flags: Namespace) -> int:
    """The port answers while the model loads, with 503."""
    engine = Engine(engine_config(flags.model, engine_options(flags)), client_policy(flags))
    listener = _listen(flags.host, flags.port)
    settings = uvicorn.Config(create_app(engine), log_level="warning", timeout_keep_alive=75)
    server = uvicorn.Server(settings)
    failures: list[Exception] = []

    def load() -> None:
        try:
            engine.start()
        except Exception as error:
            failures.append(error)
            server.should_exit = True
            return
        gc.freeze()  # a full collection over all imports would stall every stream
        host = f"[{flags.host}]" if ":" in flags.host else flags.host
        log.info("serving at http://%s:%d", host, listener.getsockname()[1])

    Thread(target=load, name="vlm-load", daemon=True).start()
    try:
        server.run([listener])
        if failures:
            raise failures[0]
    finally:
        engine.close()
    return 0


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise LoadError(f"cannot listen on {host} port {port}: {cause}") from None
