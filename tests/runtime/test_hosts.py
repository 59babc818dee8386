"""One model across the nodes of a Ray cluster, all of which are on this machine's loopback."""

import ipaddress
import secrets
import socket
import tempfile
from contextlib import closing, suppress
from subprocess import PIPE

import openai
import psutil
import pytest

from tests.batch.stand_in import python
from tests.support.pictures import scene, user
from tests.support.ranks import assert_gone
from tests.support.server import Server, eventually, picture
from vlm import peers

QUESTION = [user(picture(scene(140, 140)), "What is this?")]


class Nodes:
    def __init__(self):
        self._process = python("-m", "tests.support.ray_nodes", stdin=PIPE, stdout=PIPE)
        self.address, self._agents = self._process.stdout.readline().strip(), []

    def tell(self, order):
        self._agents += self.processes("Agent")  # Ray's own, which outlive their node for a minute
        print(order, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "done\n"

    def processes(self, part):
        """The cluster's, with `part` in their command line."""
        found = []
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [process] * (part in " ".join(process.cmdline()))
        return found

    def close(self):
        self._process.communicate()
        for agent in self._agents:
            with suppress(psutil.Error):
                agent.kill()


@pytest.fixture
def nodes(monkeypatch):
    pytest.importorskip("ray", reason="Ray has no wheel for this Python")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # short, for sockets
        settings = {
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: loopback only
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        with closing(Nodes()) as nodes:
            nodes.tell("add")
            yield nodes


def test_a_model_on_two_nodes_until_each_is_killed(nodes, qwen, tiny_qwen):
    expected = qwen.chat(QUESTION, max_tokens=8, temperature=0).text
    flags = ["--device=cpu", "--dtype=float32", "--no-ui", "-pp", "2", "--ray", nodes.address]
    with Server(tiny_qwen, *flags) as server:

        def ask(**options):
            create = server.client().chat.completions.create
            return create(model=str(tiny_qwen), messages=QUESTION, temperature=0, **options)

        for victim in (1, 0):  # the second is the head
            assert eventually(lambda: server.http.get("/health").status_code == 200), server.log
            assert ask(max_tokens=8).choices[0].message.content == expected
            ranks, hosts = nodes.processes("vlm.runtime"), nodes.processes("ray::host_ranks")
            assert len(ranks) == len({host.ppid() for host in hosts}) == 2
            ends = {c.laddr.ip for rank in ranks for c in rank.net_connections("inet")}
            assert all(ipaddress.ip_address(x.removeprefix("::ffff:")).is_loopback for x in ends)

            stream = ask(max_tokens=4000, stream=True, extra_body={"ignore_eos": True})
            next(stream)
            nodes.tell(victim)
            with pytest.raises(openai.APIError, match=r"rank \d was lost with its node"):
                list(stream)
            assert_gone(ranks + hosts)
            if victim:
                nodes.tell("add")


def test_a_door_admits_only_those_who_know_the_secret():
    secret = peers.new_secret()
    with closing(peers.Door("127.0.0.1", secret)) as door:
        place = door.address, door.port
        with socket.create_connection(place), socket.create_connection(place) as noisy:
            noisy.sendall(bytes(100))  # and the other says nothing, which holds up nobody
            with pytest.raises(ConnectionError):
                peers.knock(*place, peers.new_secret(), 1)
            with peers.knock(*place, secret, 2) as guest:
                number, admitted = door.admit(5)
                guest.sendall(b"!")
                assert (number, admitted.recv(1), door.admit(0.1)) == (2, b"!", None)
                admitted.close()
    with pytest.raises(ConnectionRefusedError):
        peers.knock(*place, secret, 3)
