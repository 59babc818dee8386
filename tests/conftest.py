import gc
import logging
import os
import signal
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# A shell's background jobs ignore Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(10_000)  # at Python 3.11's 700, the collector takes a tenth of the tests' time
# The front's tests also run where torch is not installed.
HAS_GPU = bool(find_spec("torch")) and import_module("torch").cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, on import


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The tests import torch and transformers, which the collector would go over and over."""
    with import_module("vlm.host").importing():
        return (yield)


def pytest_collection_modifyitems(items):
    """The short files of `processors` go last, so that no worker waits long for another."""
    last = Path(__file__).with_name("processors")
    items.sort(key=lambda item: item.path.is_relative_to(last))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def no_collection_in_a_capture(request):
    """Destroying an earlier model's CUDA graphs would break the capture of the next one's."""
    if request.node.get_closest_marker("gpu"):
        gc.collect()
        gc.disable()
        request.addfinalizer(gc.enable)


@pytest.fixture(autouse=True)
def same_log_level():
    """A command that a test runs in this process sets the level, which later tests would see."""
    level = logging.getLogger("vlm").level
    yield
    logging.getLogger("vlm").setLevel(level)


@pytest.fixture(scope="session")
def shared():
    """Other people's files, which a user's clone does not have."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "checkpoints").is_dir():
        if os.environ.get("VLM_REQUIRE_SHARED") == "1":
            pytest.fail(f"{folder} is missing")
        pytest.skip("needs the reference files in ../shared")
    return folder


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    """The folder of a tiny random Qwen2.5-VL, in the published layout."""
    from tests.support.checkpoints import write_qwen2_5_vl

    return write_qwen2_5_vl(tmp_path_factory.mktemp("tiny-qwen"))


@pytest.fixture(scope="session")
def tiny_smol(tmp_path_factory):
    """The folder of a tiny random SmolVLM2. Its tokenizer is downloaded, so mark with `weights`."""
    from tests.support.checkpoints import write_smolvlm2

    return write_smolvlm2(tmp_path_factory.mktemp("tiny-smol"))


@pytest.fixture(scope="session")
def qwen(tiny_qwen):
    """One running VLM on the tiny Qwen2.5-VL. Starting a worker takes seconds, so share it."""
    from vlm import VLM

    with VLM(tiny_qwen, device="cpu", dtype="float32") as model:
        yield model


@pytest.fixture(scope="session")
def smol():
    """One running VLM on SmolVLM2's real weights. Mark its users with `weights`."""
    from tests.support.checkpoints import SMOLVLM2
    from vlm import VLM

    with VLM(SMOLVLM2, device="cpu", dtype="float32") as model:
        yield model
