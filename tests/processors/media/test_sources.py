import base64
import os
from urllib.parse import quote

import numpy as np
import pytest

from vlm.errors import InvalidInput
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.media.sources import read

DATA = bytes(range(256))
TEXT = base64.b64encode(DATA).decode()
TRUSTING, GUARDED = MediaPolicy(), MediaPolicy(trusted=False)


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{TEXT}",
        f"data:image;base64,{TEXT}",
        f"data:;base64,{TEXT.rstrip('=')}",
        f" DATA:image/png;charset=utf-8;BASE64, {TEXT}\n",
        f"data:image/png;base64,{base64.encodebytes(DATA).decode()}".replace("\n", "\r\n"),
        f"data:image/png;base64,{base64.urlsafe_b64encode(DATA).decode()}",
        f"data:image/png;base64,{quote(TEXT, safe='')}",
        f"data:image/png,{quote(DATA)}",
    ],
    ids=range(8),
)
def test_data_urls_as_clients_write_them(url):
    assert read(url, GUARDED) == DATA


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("data:image/png;base64", "comma"),
        ("data:image/png;base64,b'AAAA'", "not valid base64"),
        ("data:image/png;base64,é\ud800", "not valid base64"),
        ("s3://bucket/key", "s3:// is not supported"),
        ("", "empty"),
        ("missing.png", "'missing.png': No such file"),
        ("nul\0.png", "not a valid path"),
        (".", "folder"),
        (7, "not int"),
        (np.zeros((3, 8, 8), np.uint8), r"not uint8 \(3, 8, 8\)"),
        (np.zeros((8, 8, 3)), "not float64"),
    ],
)
def test_refusals(source, message):
    with pytest.raises(InvalidInput, match=message):
        read(source, TRUSTING)


@pytest.mark.parametrize("shape", [(4, 6), (4, 6, 1), (4, 6, 3), (4, 6, 4)])
def test_arrays(shape):
    assert read(np.zeros(shape, np.uint8)[::-1], TRUSTING).size == (6, 4)


def test_paths(tmp_path):
    path = tmp_path / "a b#%20é.png"
    path.write_bytes(DATA)
    for source in (path, str(path), path.as_uri()):
        assert read(source, TRUSTING) == DATA
        with pytest.raises(InvalidInput, match="--allow-media-dir"):
            read(source, GUARDED)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InvalidInput, match="not a file"):
        read(tmp_path / "pipe", TRUSTING)


def test_an_allowed_folder_is_not_left_by_links_or_dots(tmp_path):
    for name in ("open", "open-not"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.png").write_bytes(DATA)
    (tmp_path / "open/out.png").symlink_to(tmp_path / "open-not/a.png")
    (tmp_path / "alias").symlink_to(tmp_path / "open")
    policy = MediaPolicy(trusted=False, allowed_dirs=(str(tmp_path / "alias"),))
    assert read(f"file://{tmp_path}/open/a.png", policy) == DATA
    for name in ("open/out.png", "open/../open-not/a.png", "open-not/a.png", "absent.png"):
        with pytest.raises(InvalidInput, match="--allow-media-dir"):
            read(f"{tmp_path}/{name}", policy)
