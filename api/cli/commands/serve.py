"""Serves the model through OpenAI's REST API, under /v1, and the web chat at /.

The flags of `vllm serve` work too; docs/migrating.md lists them.
"""

import gc
import ipaddress
import logging
import re
import resource
import signal
import socket
import ssl
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from threading import Thread
from typing import TYPE_CHECKING

from msgspec.structs import replace

from vlm import LoadError
from vlm.batch.runners import cluster
from vlm.config import engine_config, parse_bytes
from vlm.engine.engine import Engine
from vlm.engine.transport.cluster import join
from vlm.host import total_memory
from vlm_api.cli import spelling, vllm_flags
from vlm_api.cli.flags import (
    add_client_flags,
    add_engine_flags,
    add_model_argument,
    api_keys,
    client_policy,
    engine_options,
    named_model,
)
from vlm_api.cli.storage_flags import add_storage_flags, open_storage
from vlm_api.server.queue import Queue

if TYPE_CHECKING:
    from vlm_api.server.replicas import Replicas

log = logging.getLogger("vlm")

_PAUSES = (0, 2, 10)  # seconds before each try at a restart: the device may still be freeing memory
_LISTS = {"--served-model-name": "served_model_name", "--api-key": "api_key"}  # of several values


def add_flags(parser: ArgumentParser) -> None:
    """Adds this command's own flags."""
    parser.set_defaults(log_format="text")
    add_model_argument(parser)
    add = parser.add_argument
    add("--config", metavar="FILE", help="read flags from this YAML file; those given here win")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="default: %(default)s")
    add("--ssl-certfile", metavar="FILE", help="serve HTTPS with this PEM certificate chain")
    add("--ssl-keyfile", metavar="FILE", help="its private key, if that is in a file of its own")
    add("--no-ui", action="store_true", help="serve the REST API alone")
    add(
        "--api-key",
        nargs="+",
        metavar="KEY",
        help="require one of these everywhere but /health (or set VLM_API_KEY)",
    )
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let its pages call the API, as https://example.com or *; repeatable",
    )
    add("--max-queue", type=int, default=4096, metavar="N", help="requests open at once (4096)")
    add("--max-queue-size", metavar="SIZE", help="what they may hold (a quarter of the memory)")
    add("--drain-timeout", type=float, default=30, metavar="SECONDS", help="after SIGTERM (30)")
    add("--replicas", type=int, metavar="N", help="run N copies of the model, on Ray Serve")
    add(
        "--ray",
        nargs="?",
        const=cluster.LOCAL,
        metavar="ADDRESS",
        help="a cluster for the replicas and their ranks: auto or HOST:PORT",
    )
    add("--allow-priority", action="store_true", help="let a negative priority go before others")
    add_storage_flags(parser)
    add_engine_flags(parser, several_names=True)
    add_client_flags(parser)


def parse(parser: ArgumentParser, arguments: Sequence[str]) -> Namespace:
    """Reads a command line in our spelling or in vLLM's, and any config file that it names."""
    if not {"-h", "--help"} & {*arguments}:
        vllm_flags.add_vllm_flags(parser)
    plain, file = spelling.plain_flags(arguments)
    fallback = file.pop("--model", None)
    lists = {name: file.pop(name) for name in _LISTS if isinstance(file.get(name), list)}
    flags = parser.parse_intermixed_args([*spelling.written_out(file), *plain])
    flags.model = named_model(flags)
    for name, setting in _LISTS.items():
        # Or `--api-key KEY MODEL` would serve the default model, with MODEL as a second key.
        if flags.model is None and len(getattr(flags, setting) or []) > 1:
            raise LoadError(
                f"{name} takes all the words that follow it; "
                "put the model before it, or name the model with --model"
            )
        if name in lists:
            if not lists[name] or not all(type(each) in (str, int) for each in lists[name]):
                raise LoadError(f"in the config file, {name} must list one word or more")
            setattr(flags, setting, [str(each) for each in lists[name]])
    if flags.model is None and fallback is not None:
        flags.model = str(fallback)
    flags.served_model_name, *flags.aliases = dict.fromkeys(flags.served_model_name or [None])
    return flags


def run(flags: Namespace) -> int:
    """Serves until a signal comes, or until the model cannot be started."""
    vllm_flags.report(flags)
    with ExitStack() as stack:
        return _serve(flags, stack)


def _serve(flags: Namespace, stack: ExitStack) -> int:
    """The port answers while the model loads, with 503."""
    keys = api_keys(flags.api_key)
    _check(flags)
    tls = _tls(flags.ssl_certfile, flags.ssl_keyfile)
    scheme = "https" if tls else "http"
    room = parse_bytes(flags.max_queue_size or total_memory() // 4)
    policy = replace(client_policy(flags), max_decode_bytes=room)
    own = Engine(engine_config(flags.model, engine_options(flags)), policy)
    if taken := own.config.lora.keys() & {*flags.aliases}:
        raise LoadError(f"the adapter {min(taken)!r} has the model's own name; give it another")
    queue, replicas = Queue(flags.max_queue, room, flags.allow_priority), None
    storage = stack.enter_context(closing(open_storage(flags)))
    listener = listen(flags.host, flags.port)
    as_vllm = flags.ray is None and flags.ray_if_running and own.config.layout.ranks > 1
    if as_vllm and _joins_cluster():
        flags.ray, flags.replicas = "auto", flags.replicas or 1
    if flags.replicas is not None or flags.ray is not None:
        ray = cluster.connected(flags.ray or cluster.LOCAL, flags.replicas, own.config)
        placement = stack.enter_context(ray)
        if placement.config.ray and placement.replicas == 1:  # only its ranks are elsewhere
            own = Engine(placement.config, policy)
        else:
            from vlm_api.server.replicas import Replicas

            replicas = Replicas(placement, own.policy, queue, flags.aliases)
    engine = stack.enter_context(closing(replicas or own))
    started = _in_background(engine.start)
    from vlm_api.app import create_app  # FastAPI takes a second to import, so the model loads first
    from vlm_api.server.http import Server
    from vlm_ui.mount import WebChat

    address, port = listener.getsockname()[:2]
    is_local = ipaddress.ip_address(address).is_loopback
    hosts = {name.lower() for name in (flags.host, *flags.allow_host)}
    guarded = hosts if is_local and not keys else None
    app = create_app(
        own, queue, keys, flags.allow_origin, replicas, storage, guarded, flags.aliases
    )
    if not keys and not is_local:
        log.warning("anyone who can reach this port can use the model; --api-key guards it")
    chat = WebChat(app, (address, port), keys, scheme)
    server = Server(app if flags.no_ui else chat, flags.drain_timeout, engine.close, tls)
    failures: list[Exception] = []

    def ready() -> None:
        gc.freeze()  # a full collection over all imports would stall every stream
        sys.setswitchinterval(0.001)  # or a busy loop would keep the media threads waiting
        host = f"[{flags.host}]" if ":" in flags.host else flags.host
        log.info("serving at %s://%s:%d", scheme, host, port)
        if sys.stderr.isatty() and not flags.no_ui:  # a person is about to open that address
            chat.start()

    def supervise() -> None:
        try:
            started.result()
            ready()
            _keep_running(engine)
        except Exception as error:
            failures.extend([] if server.should_exit else [error])
            server.should_exit = True

    signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again after the drain
    Thread(target=supervise, name="vlm-supervise", daemon=True).start()
    try:
        server.run([listener])
        if failures:
            raise failures[0]
    finally:
        chat.close()
    return 0


def _in_background(work: Callable[[], None]) -> Future[None]:
    """Unlike an executor's thread, this one does not keep the process from ending."""
    outcome = Future[None]()

    def run() -> None:
        try:
            work()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    Thread(target=run, name="vlm-start", daemon=True).start()
    return outcome


def _keep_running(engine: "Engine | Replicas") -> None:
    while cause := engine.wait_for_failure():
        log.error("%s; starting another", cause)
        for pause in _PAUSES:
            time.sleep(pause)
            try:
                engine.start()
                break
            except LoadError as error:
                if pause == _PAUSES[-1]:
                    raise
                log.error("%s; trying again", error)


def _joins_cluster() -> bool:
    try:
        join("auto")
    except LoadError as error:
        log.info("all ranks start on this machine (%s)", error)
        return False
    return True


def _check(flags: Namespace) -> None:
    if flags.max_queue < 1:
        raise LoadError("--max-queue must be at least 1")
    if not 0 <= flags.drain_timeout <= 86_400:
        raise LoadError("--drain-timeout must be from 0 to 86400 seconds")
    for origin in flags.allow_origin:
        if not re.fullmatch(r"\*|[a-z-]+://[^/\sA-Z]+", origin):
            raise LoadError(
                f"--allow-origin takes * or one like https://example.com, not {origin!r}"
            )


def _tls(certificate: str | None, key: str | None) -> ssl.SSLContext | None:
    if certificate is None:
        if key is not None:
            raise LoadError("--ssl-keyfile needs --ssl-certfile")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # or it would wait for one
    except OSError as error:
        cause = error.strerror
        if isinstance(error, ssl.SSLError):
            cause = "they must be a PEM certificate and its own key, with no passphrase"
        files = f"{certificate!r} and {key!r}" if key is not None else repr(certificate)
        raise LoadError(f"cannot serve HTTPS with {files}: {cause}") from None
    return context


def listen(host: str, port: int) -> socket.socket:
    """Opens the port at once, so that a busy one is an error before any model loads."""
    with suppress(ValueError, OSError):  # each client takes a file, and the usual limit is 1024
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise LoadError(f"cannot listen on {host} port {port}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit it
    return listener
