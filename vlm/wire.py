"""Starting another of our processes, the socket to it, and the messages that pass there.

A frame is a msgpack header followed by the raw bytes of each array in it. Nothing is pickled.
"""

import contextlib
import logging
import math
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path
from threading import Lock
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from vlm import logs
from vlm.config import EngineConfig
from vlm.inputs import Request
from vlm.step import Gauges, Progress, StepPlan


class Seat(Struct, frozen=True):
    """Where one of a model's ranks runs."""

    rank: int = 0
    address: str = "127.0.0.1"  # of its machine: the only one that it listens on
    secret: bytes = b""  # what the ranks of this launch prove to each other
    index: int = 0  # among the ranks of its machine, which take a GPU each
    neighbours: int = 1  # how many those are


class Open(Struct, tag=True):
    """Asks the worker to open its device. It answers with Device."""

    config: EngineConfig
    seat: Seat = Seat()


class Device(Struct, tag=True):
    """The device that the worker opened."""

    name: str
    is_gpu: bool
    memory: int
    port: int = 0  # where rank 0 waits for the others, if there are any

    def gpu_memory(self, config: EngineConfig) -> int:
        """The bytes of GPU memory that these settings allow. 0 on a CPU."""
        limit = config.on_device(self.memory).max_memory or self.memory
        return min(self.memory, limit) if self.is_gpu else 0


class Join(Struct, tag=True):
    """Where ranks meet. Each of several gets one after its Device, and does not answer."""

    address: str
    port: int


class Load(Struct, tag=True):
    """Answered with Ready. Random weights are made never to choose the `unprintable` ids."""

    folder: str
    unprintable: list[int]
    eagle: str | None = None  # its folder
    adapters: dict[str, str] = {}  # their folders, by name


class Ready(Struct, tag=True):
    """The limits of the model that the worker loaded."""

    summary: str
    max_model_len: int
    max_running: int
    max_item_tokens: int
    max_slice_tokens: int  # of one picture, tile or frame group
    vocab_size: int
    generates: bool = True  # false without an LM head, as in an embedding model
    decodes_photos: bool = False  # whether it answers a Photo
    kv_tokens: int = 0  # of the pool of full pages


class Failed(Struct, tag=True):
    """In place of any other answer. The worker then exits."""

    reason: str
    callers_fault: bool = False


class Submit(Struct, tag=True):
    """The worker holds the data of each item until the front tells it to `drop` that digest.

    So an item that it holds comes without data.
    """

    request: Request
    drop: list[bytes]


class Abort(Struct, tag=True):
    """Ends a request, which may have finished already."""

    id: int


class Photo(Struct, tag=True):
    """A JPEG file to decode on the device. Answered with Pixels."""

    id: int
    file: np.ndarray
    orientation: int  # EXIF's, which the file no longer has
    scale: int  # each side is first divided by this, by averaging
    size: tuple[int, int]  # the width and height that it is then resized to, bicubically


class Pixels(Struct, tag=True):
    """A decoded Photo: uint8 [height, width, 3], or None if it failed or may be damaged."""

    id: int
    pixels: np.ndarray | None


class Step(Struct, tag=True):
    """From a group's leader to its other ranks."""

    plan: StepPlan


class Encoded(Struct):
    """From a pipeline's first stage to its leader, for each step that had items to encode."""

    failures: dict[bytes, str]  # by digest


class Wake(Struct, tag=True):
    """From a leader, through the front, to those that share its experts: a round is due."""

    round: int


class Stepped(Struct, tag=True):
    """Also sent with no progress: now and then during long work, and on falling idle."""

    progress: list[Progress]
    gauges: Gauges


class Hear(Struct):
    """To the transcriber's process, which answers with Heard or Failed."""

    folder: str
    start: float  # in seconds from the file's start
    wave: np.ndarray  # float32 at 16 kHz, for at most 30 seconds
    language: str | None


class Segment(Struct, frozen=True):
    """A stretch of transcribed speech, with its times in seconds."""

    start: float
    end: float
    text: str


class Heard(Struct, tag=True):
    """The transcriber's result."""

    segments: list[Segment]
    language: str


ToWorker = Open | Join | Load | Submit | Abort | Photo | Step | Wake
ToFront = Device | Ready | Failed | Stepped | Pixels | Wake

Incoming = TypeVar("Incoming")
_LENGTH = struct.Struct("<I")
_SMALL = 1 << 17


def spawn(module: str) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Starts one of our processes. Returns it, and our end of the socket to it."""
    ours, theirs = socket.socketpair()
    return spawn_on(module, theirs), ours


def spawn_on(module: str, theirs: socket.socket) -> subprocess.Popen[bytes]:
    """Runs `python -m module FD LOG_LEVEL`, importing the same `vlm` as this process."""
    environment = dict(os.environ, HF_HUB_DISABLE_TELEMETRY="1")
    environment[logs.FORMAT_VARIABLE] = logs.current_format()
    environment.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    environment.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns that it will change
    if "OMP_WAIT_POLICY" not in environment:
        # torch's threads would spin for milliseconds at each op while a decode has a mate's core.
        environment.setdefault("GOMP_SPINCOUNT", "10000")
    root = str(Path(__file__).parents[1])
    paths = [path for path in sys.path if path not in ("", str(Path.cwd()))] + [root]
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    level = logging.getLogger("vlm").getEffectiveLevel()
    with theirs:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(level)],
            pass_fds=[theirs.fileno()],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=2,  # stdout is for results
            start_new_session=True,  # Ctrl-C is for the front to handle
        )


def cause_of_death(process: subprocess.Popen[bytes], who: str = "the worker") -> str:
    """Of a process whose socket has closed."""
    try:
        code = process.wait(0.5)
    except subprocess.TimeoutExpired:
        process.kill()
        return f"{who} stopped"
    if code == -9:
        return f"{who} was killed, perhaps because the machine ran out of memory"
    return f"{who} stopped with exit status {code}"


class Channel(Generic[Incoming]):
    """Any thread may send, while one receives."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        self._socket, self._sending = connection, Lock()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(
            incoming, dec_hook=self._read_array
        )

    def send(self, message: Struct) -> None:
        """Raises OSError once the other side has gone."""
        arrays: list[np.ndarray] = []

        def describe(array: np.ndarray) -> tuple[str, tuple[int, ...]]:
            arrays.append(np.ascontiguousarray(array))
            return array.dtype.str, array.shape

        header = msgspec.msgpack.encode(message, enc_hook=describe)
        # Every call must win back the interpreter's lock, so small arrays go out with the header.
        pieces: list[bytes | memoryview] = [_LENGTH.pack(len(header)), header]
        with self._sending:
            for array in arrays:
                raw = array.reshape(-1).view(np.uint8).data
                if len(raw) < _SMALL:
                    pieces.append(raw)
                else:
                    self._socket.sendall(b"".join(pieces))
                    self._socket.sendall(raw)
                    pieces = []
            if pieces:
                self._socket.sendall(b"".join(pieces))

    def receive(self) -> Incoming:
        """Raises EOFError once the other side has gone."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size).data)
        return self._decoder.decode(self._read(length).data)

    def close(self) -> None:
        """Wakes a thread that waits in `receive`."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _read_array(self, _: type, description: Any) -> np.ndarray | None:
        if description is None:
            return None
        dtype, shape = np.dtype(description[0]), description[1]
        return np.ndarray(shape, dtype, self._read(dtype.itemsize * math.prod(shape)))

    def _read(self, size: int) -> np.ndarray:
        buffer = np.empty(size, np.uint8)
        rest = buffer.data
        while rest:
            try:
                # One call for the whole array, so that the interpreter's lock is taken once.
                count = self._socket.recv_into(rest, 0, socket.MSG_WAITALL)
            except OSError:
                count = 0
            if not count:
                raise EOFError
            rest = rest[count:]
        return buffer
