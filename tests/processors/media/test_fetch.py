"""Every connection here goes to a loopback server that the test starts."""

import contextlib
import gzip
import socket
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import trustme

from vlm.errors import InvalidInput
from vlm.processors.media import fetch as fetcher
from vlm.processors.media.fetch import fetch, is_public
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.media.sources import read


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers)
        route, _, argument = self.path[1:].partition("?")
        with contextlib.suppress(OSError):
            for piece in self.reply(route, unquote(argument)):
                self.wfile.write(piece)

    def reply(self, route, argument):
        if route in ("to", "loop"):
            yield f"HTTP/1.0 302 Found\r\nLocation: {argument or '/loop'}\r\n\r\n".encode()
            return
        yield b"HTTP/1.0 404 Not Found\r\n" if route == "missing" else b"HTTP/1.0 200 OK\r\n"
        if route == "gzip":
            yield b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(bytes(int(argument)))
        elif route == "claims":
            yield f"Content-Length: {argument}\r\n\r\nshort".encode()
        elif route == "zeros":
            yield b"\r\n" + bytes(int(argument))
        elif route.startswith("drip"):
            yield b"\r\n" if route == "drip-body" else b"X-Slow: "
            while True:
                time.sleep(0.02)
                yield b"x"
        else:
            yield b"\r\ncontent"

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.seen, server.port = [], server.server_address[1]
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with serving() as running:
        yield running


def loopback(_):
    return ["127.0.0.1"]


def get(server, path, **limits):
    policy = MediaPolicy(trusted=False, allowed_hosts=("Media.test",), **limits)
    return fetch(f"http://media.test:{server.port}/{path}", policy, loopback).read()


def test_a_python_caller_reaches_any_host(server):
    assert read(f"http://me:secret@127.0.0.1:{server.port}/to?/a b", MediaPolicy()) == b"content"
    assert server.seen[0]["Authorization"] == "Basic bWU6c2VjcmV0"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
def test_a_client_does_not_reach_loopback(server, host):
    with pytest.raises(InvalidInput, match=r"not a public address.*--allow-media-host"):
        read(f"http://{host}:{server.port}/", MediaPolicy(trusted=False))
    assert not server.seen


def test_which_addresses_are_public():
    """Arithmetic only: nothing is sent to these."""
    private = (
        "0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.2 169.254.1.1 172.16.0.1 192.168.1.1 224.0.0.1 "
        "255.255.255.255 :: ::1 ::a00:1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: 2001::1 "
        "fc00::1 fe80::1%1 fec0::1 ff0e::1"
    )
    assert not any(map(is_public, private.split()))
    assert all(map(is_public, ["11.0.0.1", "::ffff:11.0.0.1", "64:ff9b::b00:1", "2600::1"]))


def test_an_exception_does_not_extend_to_a_redirect(server):
    assert get(server, "to?/") == b"content"
    with serving() as other:
        with pytest.raises(InvalidInput, match=r"other\.test is not a public address"):
            get(server, f"to?http://other.test:{other.port}/")
        policy = MediaPolicy(trusted=False, allowed_hosts=(f"127.0.0.1:{server.port}",))
        with pytest.raises(InvalidInput, match="not a public address"):
            fetch(f"http://127.0.0.1:{server.port}/to?http://127.0.0.1:{other.port}/", policy)
        assert not other.seen


def test_the_connection_goes_to_the_address_that_was_checked(server, monkeypatch):
    monkeypatch.setattr(fetcher, "is_public", lambda address: address == "127.0.0.1")
    url, policy = f"http://media.test:{server.port}/", MediaPolicy(trusted=False)
    answers = iter([["127.0.0.1"]])  # a second lookup would fail
    assert fetch(url, policy, lambda _: next(answers)).read() == b"content"
    assert server.seen[0]["Host"] == f"media.test:{server.port}"
    with pytest.raises(InvalidInput, match="not a public address"):
        fetch(url, policy, lambda _: ["127.0.0.1", "::ffff:127.0.0.1"])


def test_only_a_trusted_caller_uses_the_proxy(server, monkeypatch):
    with serving() as proxy:
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.port}")
        get(server, "")
        assert (len(server.seen), len(proxy.seen)) == (1, 0)
        fetch(f"http://media.test:{server.port}/", MediaPolicy(), loopback)
        assert (len(server.seen), len(proxy.seen)) == (1, 1)


def test_certificates_are_checked_against_the_name(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("media.test").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("no_proxy", "*")
    with serving(context) as server:
        assert (
            fetch(f"https://media.test:{server.port}", MediaPolicy(), loopback).read() == b"content"
        )
        with pytest.raises(InvalidInput, match="certificate"):
            fetch(f"https://other.test:{server.port}", MediaPolicy(), loopback)


@pytest.mark.parametrize("route", ["zeros", "gzip"])
@pytest.mark.parametrize("size", [5, 20 << 20])
def test_small_and_large_downloads(server, route, size):
    assert get(server, f"{route}?{size}") == bytes(size)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing", "status 404"),
        ("loop", "redirects more than 10"),
        ("to?file:///absent.png", "must be http"),
        ("to?http://media.test:99999/", "malformed"),
        ("claims?99", "cut short"),
        ("claims?2000000", "limit of 1 MB"),
        ("zeros?2000000", "limit of 1 MB"),
        ("gzip?2000000", "limit of 1 MB"),
    ],
)
def test_refusals(server, path, message):
    with pytest.raises(InvalidInput, match=message):
        get(server, path, max_download_bytes=1_000_000)


@pytest.mark.parametrize("path", ["drip-body", "drip-header"])
def test_a_slow_drip_meets_the_deadline(server, path):
    with pytest.raises(InvalidInput, match="did not arrive in time"):
        get(server, path, download_seconds=0.2)


def test_lookups_that_fail_or_stall(server):
    def unknown(_):
        raise socket.gaierror

    with pytest.raises(InvalidInput, match="no such host"):
        fetch("http://media.test/", MediaPolicy(), unknown)
    release = threading.Event()
    with pytest.raises(InvalidInput, match="did not arrive in time"):
        fetch("http://media.test/", MediaPolicy(download_seconds=0.1), lambda _: release.wait())
    release.set()
