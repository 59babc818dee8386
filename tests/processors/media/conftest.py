from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[4] / "shared"
    if not folder.is_dir():
        pytest.skip("../shared is absent")
    return folder
