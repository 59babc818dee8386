"""Times transformers' own `generate`, in static batches, for `vlm bench --baseline`.

It reads its order from stdin as JSON, and prints the timings as JSON.
"""

import json
import sys
import time
from typing import Any

import torch
import transformers

from vlm.backends import open_backend, open_device
from vlm.processors.media.pictures import load_image

Json = dict[str, Any]

# For `generate`: the likeliest token each time and no early end, whatever the checkpoint prefers.
GREEDY: Json = {
    "do_sample": False,
    "repetition_penalty": 1.0,
    "eos_token_id": [],
    "pad_token_id": 0,
    "use_cache": True,
}


class _Clock:
    """A streamer for `generate`, which hands it the prompt and then each step's tokens."""

    def __init__(self) -> None:
        self.ticks: list[float] = []

    def put(self, _: object) -> None:
        self.ticks.append(time.perf_counter())

    def end(self) -> None:
        del self.ticks[0]


def run_batch(model: Any, processor: Any, batch: list[Json]) -> list[tuple[float, float, int, int]]:
    """Decoding and preparing the pictures count, as they do for a server."""
    began, turns, images = time.perf_counter(), [], []
    for request in batch:
        picture, question = request["messages"][0]["content"]
        images.append([load_image(picture["image_url"]["url"])])
        turns.append([{"role": "user", "content": [{"type": "image"}, question]}])
    options: Json = {}
    if "do_image_splitting" in vars(processor.image_processor):
        options["do_image_splitting"] = batch[0].get("detail") != "low"
    elif limit := batch[0].get("mm_processor_kwargs", {}).get("max_pixels"):
        options["size"] = {"shortest_edge": 1, "longest_edge": limit}
    texts = processor.apply_chat_template(turns, add_generation_prompt=True)
    inputs = processor(text=texts, images=images, padding=True, return_tensors="pt", **options)
    clock = _Clock()
    model.generate(
        **inputs.to(model.device, model.dtype),
        max_new_tokens=max(request["max_tokens"] for request in batch),
        **GREEDY,
        streamer=clock,
    )
    return [
        (clock.ticks[0] - began, clock.ticks[n - 1] - began, int(mask.sum()), n)
        for mask, n in zip(inputs["attention_mask"], (r["max_tokens"] for r in batch), strict=True)
    ]


@torch.inference_mode()
def main() -> None:
    """Time the workloads described on stdin, and print the results."""
    order = json.load(sys.stdin)
    options, results = order["options"], {}
    device = open_device(options.get("device", "auto"))
    dtype = open_backend(device, options.get("dtype", "auto")).dtype
    source = {"pretrained_model_name_or_path": order["model"], "revision": options.get("revision")}
    processor = transformers.AutoProcessor.from_pretrained(**source, padding_side="left")
    if (tokenizer := processor.tokenizer).pad_token is None:  # padding is masked, so any will do
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    model: Any = transformers.AutoModelForImageTextToText.from_pretrained(**source, dtype=dtype)
    model.to(device)
    for name, (size, (warm_up, *requests)) in order["runs"].items():
        run_batch(model, processor, [warm_up])
        began, timings = time.perf_counter(), []
        for first in range(0, len(requests), size):
            timings += run_batch(model, processor, requests[first : first + size])
        results[name] = time.perf_counter() - began, timings
    print(json.dumps(results))


if __name__ == "__main__":
    main()
