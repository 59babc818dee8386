"""TCP connections between the processes of one launch, which prove to each other a shared secret.

Each end sends a random challenge, and answers the other's with an HMAC. So the secret never
travels, and nothing that a stranger sends is ever decoded. The traffic is not encrypted.
"""

import hmac
import secrets
import socket
import struct
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread

_SIZE = 32  # bytes of a secret, a challenge and a proof
_NUMBER = struct.Struct("<i")
_HANDSHAKE = 30  # seconds
# A machine that loses power closes no socket. These notice its silence within a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}


def new_secret() -> bytes:
    """Return a secret for one launch."""
    return secrets.token_bytes(_SIZE)


def listen(address: str) -> socket.socket:
    """Open a free port, on this address only."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family)


class Door:
    """A port that admits those who know the secret, each under a number that it gives."""

    def __init__(self, address: str, secret: bytes) -> None:
        self._listener, self._secret = listen(address), secret
        self.address, self.port = address, int(self._listener.getsockname()[1])
        self._admitted: SimpleQueue[tuple[int, socket.socket]] = SimpleQueue()
        Thread(target=self._accept, name="vlm-door", daemon=True).start()

    def admit(self, seconds: float | None = None) -> tuple[int, socket.socket] | None:
        """Return the next arrival, or None if there is none in time."""
        try:
            return self._admitted.get(timeout=seconds)
        except Empty:
            return None

    def close(self) -> None:
        """Close the port. Connections that `admit` has returned go on."""
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        while arrival := self.admit(0):
            arrival[1].close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:  # a thread each, so that a silent stranger holds up nobody
                Thread(target=self._check, args=self._listener.accept()[:1], daemon=True).start()

    def _check(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(_HANDSHAKE)
            connection.sendall(ours := secrets.token_bytes(_SIZE))
            number, theirs, proof = (_read(connection, n) for n in (_NUMBER.size, _SIZE, _SIZE))
            _verify(proof, _proof(self._secret, b"guest", ours, number))
            connection.sendall(_proof(self._secret, b"door", theirs, number))
            self._admitted.put((_NUMBER.unpack(number)[0], _tuned(connection)))
        except OSError:
            connection.close()


def knock(address: str, port: int, secret: bytes, number: int) -> socket.socket:
    """Connect to a Door. Raises OSError unless both ends know the secret."""
    connection = socket.create_connection((address, port), _HANDSHAKE)
    try:
        theirs, ours, own = _read(connection, _SIZE), new_secret(), _NUMBER.pack(number)
        connection.sendall(own + ours + _proof(secret, b"guest", theirs, own))
        _verify(_read(connection, _SIZE), _proof(secret, b"door", ours, own))
    except OSError:
        connection.close()
        raise
    return _tuned(connection)


def _proof(secret: bytes, role: bytes, challenge: bytes, number: bytes) -> bytes:
    return hmac.digest(secret, role + challenge + number, "sha256")


def _verify(given: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(given, expected):
        raise ConnectionRefusedError("the other end does not know this launch's secret")


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionRefusedError("the other end closed the connection")
        data += more
    return data


def _tuned(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if option := getattr(socket, name, None):  # macOS lacks the first
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection
