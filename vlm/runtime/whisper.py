"""The transcriber's process: `python -m vlm.runtime.whisper FD`.

It runs on the CPU, because the device's memory belongs to the model that is served.
"""

import logging
import os
import socket
import sys
from copy import copy
from functools import cache, wraps
from queue import SimpleQueue
from threading import Thread
from typing import Any

from vlm import host
from vlm.runtime.__main__ import leave_stopping_to_the_front, listen
from vlm.wire import Channel, Failed, Hear, Heard, Segment

_RATE = 16_000
_NO_SPEECH = 0.8  # above this, whatever Whisper would go on to write is invented


@cache
def _load(folder: str) -> tuple[Any, Any]:
    with host.importing():
        import torch
        import transformers

        whisper = transformers.WhisperForConditionalGeneration
    torch.set_num_threads(min(torch.get_num_threads(), host.cores()))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = whisper.from_pretrained(folder, dtype="float32", use_safetensors=True)
    _encode_once(model.get_encoder())
    return model, transformers.WhisperProcessor.from_pretrained(folder)


def _encode_once(encoder: Any) -> None:
    """Keep the encoder's last result. The language, each check and each try would run it anew."""
    forward, last = encoder.forward, list[Any]()

    @wraps(forward)
    def remembering(input_features: Any, *others: Any, **options: Any) -> Any:
        if not (last and last[0].equal(input_features)):
            last[:] = input_features, forward(input_features, *others, **options)
        return copy(last[1])  # `generate` replaces its fields

    encoder.forward = remembering


def hear(request: Hear) -> Heard | Failed:
    """Transcribe one stretch of sound."""
    model, processor = _load(request.folder)  # first, since it imports torch faster
    import torch

    config = model.generation_config
    languages = {name.strip("<|>"): i for name, i in getattr(config, "lang_to_id", {}).items()}
    if request.language and request.language not in (languages or ["en"]):
        return Failed(f"the transcriber knows no language {request.language[:20]!r}", True)
    inputs = processor.feature_extractor(
        request.wave, sampling_rate=_RATE, return_tensors="pt", return_attention_mask=True
    )
    with torch.inference_mode():
        # The first step tells both the language, and whether anyone speaks.
        first = torch.tensor([[config.decoder_start_token_id]])
        chances = model(inputs.input_features, decoder_input_ids=first).logits[0, 0].softmax(0)
        likeliest = max(languages, key=lambda name: chances[languages[name]], default="en")
        language = request.language or likeliest
        if chances[config.no_timestamps_token_id - 1] > _NO_SPEECH:  # that id is <|nospeech|>
            return Heard([], language)
        torch.manual_seed(0)  # the same recording gives the same words
        output = model.generate(
            **inputs,
            **({"language": language, "task": "transcribe"} if languages else {}),
            return_timestamps=True,
            return_segments=True,
            # Whisper's own recipe: try again, warmer, if the text loops or is unlikely.
            temperature=(0.0, 0.2, 0.4, 0.6),
            compression_ratio_threshold=1.35,
            logprob_threshold=-1.0,
            no_speech_threshold=0.6,
        )
    seconds, segments = len(request.wave) / _RATE, []
    for found in output["segments"][0]:
        text = processor.tokenizer.decode(found["tokens"], skip_special_tokens=True).strip()
        start, end = float(found["start"]), min(float(found["end"]), seconds)
        if start < seconds and any(map(str.isalnum, text)):
            times = (round(request.start + time, 2) for time in (start, end))
            segments.append(Segment(next(times), next(times), text))
    return Heard(segments, language)


def main() -> None:
    """Run the transcriber's process, on the socket that the front handed down."""
    leave_stopping_to_the_front()
    os.environ.update(CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")
    os.nice(5)  # replies under way come first
    channel: Channel[Any] = Channel(socket.socket(fileno=int(sys.argv[1])), Hear)
    inbox: SimpleQueue[Any] = SimpleQueue()
    Thread(target=listen, args=(channel, inbox, SimpleQueue()), daemon=True).start()
    while True:
        try:
            answer = hear(inbox.get())
        except Exception as error:  # one recording fails alone
            logging.exception("the transcriber failed")
            answer = Failed(f"the transcriber failed: {' '.join(str(error).split())[:200]}")
        channel.send(answer)


if __name__ == "__main__":
    main()
