"""A request that is still being prepared when the worker goes."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from tests.support.pictures import user
from vlm import EngineError
from vlm.config import EngineConfig
from vlm.engine.engine import Engine
from vlm.engine.request.decode import read_request
from vlm.processors.media.policy import MediaPolicy


@pytest.mark.parametrize("notice", [Engine.wait_for_failure, Engine.close])
def test_it_fails_without_waiting_for_its_media(notice):
    engine = Engine(EngineConfig(), MediaPolicy(trusted=False))
    link = SimpleNamespace(failure=None, ended=threading.Event(), holds=None)

    async def endless_download(*_):
        link.failure = "the worker was killed"
        link.ended.set()
        threading.Thread(target=notice, args=[engine]).start()
        await asyncio.Event().wait()

    intake = SimpleNamespace(prepare=endless_download, close=lambda: None)
    info, replies = SimpleNamespace(generates=True), SimpleNamespace(ids=None)
    engine._loaded = SimpleNamespace(link=link, intake=intake, info=info, replies=replies)
    with pytest.raises(EngineError, match="was killed"):
        asyncio.run(asyncio.wait_for(engine.prepare(read_request([user("Hi")], {})), 60))
    assert not engine._preparing
