"""Reads publishers' small files and tensor lists from the reference folder."""

import itertools
import json
import re
import shutil

from tests.support.rig import result_of
from vlm.checkpoint import Checkpoint
from vlm.engine.request.decode import read_request
from vlm.processors.media.policy import MediaPolicy
from vlm.wire import Ready

QWEN2, QWEN3, GLM = "Qwen2-VL-2B-Instruct-AWQ", "Qwen3-VL-4B-Instruct", "GLM-4.1V-9B-Thinking"
KIMI, AUDIO = "Kimi-VL-A3B-Instruct", "Qwen2-Audio-7B-Instruct"
QWEN3_5, GEMMA3, GEMMA4 = "Qwen3.5-0.8B", "gemma-3-4b-it", "gemma-4-E2B-it"
# Each checkpoint, and the one whose small files stand in for those that are not on record.
LISTED = {
    "Qwen2-VL-2B-Instruct": QWEN2,
    "Qwen2-VL-7B-Instruct": QWEN2,
    **{name: name for name in ("Qwen2.5-VL-3B-Instruct", "Qwen2.5-VL-7B-Instruct")},
    **{f"Qwen3-VL-{size}-Instruct": QWEN3 for size in ("2B", "4B", "8B", "30B-A3B")},
    **dict.fromkeys([GLM, "GLM-4.5V"], GLM),
    KIMI: KIMI,
    AUDIO: AUDIO,
    **dict.fromkeys([QWEN3_5, "Qwen3.5-27B", "Qwen3.6-35B-A3B"], QWEN3_5),
    **dict.fromkeys([GEMMA3, "gemma-3-27b-it"], GEMMA3),
    **{f"gemma-4-{size}-it": GEMMA4 for size in ("E2B", "E4B", "12B", "26B-A4B", "31B")},
}
LLAVA, ONEVISION, PIXTRAL = (
    "llava-v1.6-mistral-7b-hf",
    "llava-onevision-qwen2-7b-ov-hf",
    "pixtral-12b",
)
MINISTRAL, INTERNVL = "Ministral-3-8B-Instruct-2512", "InternVL3-8B-hf"
SCOUT = "Llama-4-Scout-17B-16E-Instruct"
LISTED |= {
    **dict.fromkeys(
        [ONEVISION, "llava-onevision-qwen2-0.5b-ov-hf", "llava-1.5-7b-hf", LLAVA], ONEVISION
    ),
    **{x: x for x in (PIXTRAL, "Mistral-Small-3.1-24B-Instruct-2503", MINISTRAL, "InternVL2-2B")},
    "LightOnOCR-2-1B-bbox-soup": "LightOnOCR-2-1B-bbox-soup",
    **dict.fromkeys([INTERNVL, "InternVL3-38B-hf", "Intern-S1-mini"], INTERNVL),
    SCOUT: SCOUT,
    "MiniCPM-V-4.6": "MiniCPM-V-4.6",
}
# These have no tensor list of their own. Each borrows from its predecessors, in this order.
SUCCESSORS = {
    "GLM-4.6V": [GLM, "GLM-4.5V"],
    "GLM-4.6V-Flash": [GLM],
    "Qwen3.8-27B": [QWEN3_5, "Qwen3.5-27B"],
}


def gather(shared, name, folder):
    for source in (*(SUCCESSORS.get(name) or [LISTED[name]]), name):
        for path in (shared / "checkpoints" / source).iterdir():
            shutil.copyfile(path, folder / path.name.replace(".trimmed", ""))
    return Checkpoint(folder)


def numbers(span):
    """Those of a list such as 0..2,5."""
    ends = (part.split("..") for part in span.strip(",.").split(","))
    return [i for each in ends for i in range(int(each[0]), int(each[-1]) + 1)]


def listed_tensors(folder):
    shapes = {}
    for line in (folder / "tensors.txt").read_text().splitlines():
        if match := re.match(r"([^#\s]+) +(\[.*\])(.*)", line):
            spans = re.findall(r"(\w)=([\d.,]+)", match[3])
            ranges = [[(key, i) for i in numbers(span)] for key, span in spans]
            for indices in itertools.product(*ranges):
                shapes[match[1].format(**dict(indices))] = tuple(json.loads(match[2]))
    return shapes


def rendered(frontend, messages, **options):
    """The prompt as text, with a star for each run of media tokens."""
    intake = frontend.intake(Ready("", 32768, 1, 16384, 16384, 262208), MediaPolicy(), gpu=True)
    job = result_of(intake.prepare(read_request(messages, options), held=lambda digest: True))
    words = [frontend.tokenizer.token_bytes(token) for token in job.prompt.token_ids.tolist()]
    for span in job.prompt.spans:
        words[span.start + 1 : span.end] = [b"*"] + [b""] * (span.length - 2)
    return b"".join(words).decode(), job
