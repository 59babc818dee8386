import functools

import pytest

from tests.support.server import Server


@pytest.fixture(scope="session")
def server(tiny_qwen):
    flags = "--served-model-name tiny --device cpu --dtype float32 --max-model-len 2048 --no-ui"
    with Server(tiny_qwen, *flags.split(), "--transcriber", "openai/whisper-tiny") as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with server.client() as opened:
        yield opened


@pytest.fixture(scope="session")
def chat(client):
    """Takes a question or messages. Options that the client lacks go in `extra`."""

    def create(messages="Hello", extra=None, **options):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        call = functools.partial(client.chat.completions.create, model="tiny", max_tokens=12)
        return call(messages=messages, extra_body=extra, **options)

    return create
