"""transformers' side of the comparison. It runs no code from a checkpoint."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from vlm.baseline import GREEDY
from vlm.checkpoint import Checkpoint
from vlm.errors import InvalidInput, LoadError
from vlm.models.registry import kind_of
from vlm.processors.base import View
from vlm.processors.media.pictures import Picture
from vlm.processors.media.video import Video
from vlm.verify.engine import Trace

Inputs = dict[str, Any]

_AUTO: Any = transformers


def why_absent(checkpoint: Checkpoint) -> str | None:
    """Says why transformers cannot run a checkpoint, if its config shows that."""
    if (kind := kind_of(checkpoint.config)) in _AUTO.CONFIG_MAPPING:
        return None
    return (
        f"transformers {transformers.__version__} has no model of type {kind!r}, and a "
        "checkpoint's own code is never run, so there is nothing to compare with"
    )


def _renamed(checkpoint: Checkpoint) -> Any:
    """The config's class, where a checkpoint has a relative's `model_type` in place of its own."""
    kind, given = kind_of(checkpoint.config), checkpoint.config["model_type"]
    if kind == given or kind not in _AUTO.CONFIG_MAPPING:
        return None
    own = _AUTO.CONFIG_MAPPING[kind]
    return own if own in _AUTO.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else None


@contextmanager
def _running(what: str) -> Iterator[None]:
    """transformers raises errors of any kind, some for requests that it just cannot take."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise LoadError("transformers ran out of memory; use --reference-device cpu") from None
    except Exception as error:
        problem = " ".join(f"{type(error).__name__}: {error}".split())
        raise LoadError(
            f"transformers' {what} fails on this request, so there is nothing to compare with; "
            f"try one piece of media at a time ({problem})"
        ) from None


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        problem = " ".join(str(error).split())
        raise LoadError(f"transformers needs another package for {what}: {problem}") from None
    except (OSError, ValueError) as error:
        raise LoadError(f"transformers cannot load {what}: {error}") from None
    except torch.OutOfMemoryError:
        raise LoadError("transformers' model does not fit; use --reference-device cpu") from None


def their_inputs(checkpoint: Checkpoint, question: str, views: Sequence[View]) -> Inputs:
    """Builds the prompt and its pixels, from the pictures, frames and sound that we decoded."""
    folder, parts = checkpoint.folder, [{"type": view.seen.kind} for view in views]
    with _loading("the processor"):
        own = _renamed(checkpoint)
        load = _AUTO.PROCESSOR_MAPPING[own] if own else _AUTO.AutoProcessor
        load = load if views else _AUTO.AutoTokenizer
        processor = load.from_pretrained(folder, trust_remote_code=False)
        if hasattr(processor, "image_processor"):  # only Pillow has every filter that configs name
            processor.image_processor = _AUTO.AutoImageProcessor.from_pretrained(
                folder, backend="pil", trust_remote_code=False
            )
    if {"type": "video"} in parts and not hasattr(processor, "video_processor"):
        raise InvalidInput("transformers takes no video for this family; give a picture")
    content = [*parts, {"type": "text", "text": question}] if views else question
    with _running("chat template"):
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )
    media = _media(views)
    bos = getattr(processor, "tokenizer", processor).bos_token
    once = {"add_special_tokens": False} if not views or (bos and text.startswith(bos)) else {}
    with _running("processor"):
        made = processor(text=[text], return_tensors="pt", **media, **once)
    return {name: value for name, value in made.items() if name != "video_metadata"}


def _media(views: Sequence[View]) -> Inputs:
    images, videos, metadata, sounds = [], [], [], []
    for view in views:
        if isinstance(origin := view.origin, Picture):
            images.append(origin.decode())
        elif isinstance(origin, Video):
            frames = np.searchsorted(origin.times, np.array(view.seen.frame_times) - 1e-3).tolist()
            videos.append(origin.decode(frames, origin.size, Image.Resampling.NEAREST))
            count = len(origin.times)
            rate = count / (origin.end - origin.times[0])
            facts = {"fps": rate, "duration": origin.end, "total_num_frames": count}
            metadata.append(facts | {"frames_indices": frames})
        else:
            sounds.append(np.concatenate([source.load() for source in view.sources]))
    media: Inputs = {"images": images and [images], "audio": sounds}
    if videos:
        media |= {"videos": videos, "video_metadata": metadata, "do_sample_frames": False}
    return {name: value for name, value in media.items() if value != []}


class Reference:
    """transformers' model, made to write the reply that ours wrote."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> None:
        with _loading("the model"):
            kind = _renamed(checkpoint) or _AUTO.AutoConfig
            config = kind.from_pretrained(checkpoint.folder, trust_remote_code=False)
            self._model, report = _loader(config).from_pretrained(
                checkpoint.folder,
                config=config,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
            self._model.to(device)
        if missing := sorted(report["missing_keys"]):
            raise LoadError(
                f"transformers finds no values for {len(missing)} tensors, such as {missing[0]}, "
                "so there is nothing to compare with"
            )
        self._decoder: Any = next(
            module
            for module in self._model.get_decoder().modules()
            if hasattr(module, "layers") and hasattr(module, "norm")
        )

    def logits(self, inputs: Inputs, tokens: Sequence[int]) -> Tensor:
        """Returns its own logits before each of the reply's `tokens`."""
        start, model = inputs["input_ids"].shape[1], self._model
        # Only beside a static cache does it use a family's own masks for generation.
        own_masks = hasattr(model, "create_masks_for_generate")
        cache = {"cache_implementation": "static", "disable_compile": True} if own_masks else {}
        with _running("model"):
            out = model.generate(
                **_AUTO.BatchFeature(inputs).to(device=model.device, dtype=model.dtype),
                prefix_allowed_tokens_fn=lambda _, ids: [tokens[len(ids) - start]],
                max_new_tokens=len(tokens),
                **GREEDY,
                **cache,
                output_logits=True,
                return_dict_in_generate=True,
            )
        return torch.cat(out.logits).float().cpu()

    def layer_by_layer(self, inputs: Inputs, ours: Trace) -> list[Tensor]:
        """Returns its states when each layer is given our input in place of its own.

        So a difference is that one layer's, and rounding does not pile up with depth. Where it
        skips prompt rows that no later row needs, a state has only the last rows.
        """
        states: list[list[Tensor]] = [[] for _ in ours.states]

        def swap(
            index: int, _: nn.Module, arguments: tuple[Any, ...], named: Mapping[str, Any]
        ) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
            theirs = arguments[0] if arguments else named["hidden_states"]
            end = inputs["input_ids"].shape[1] + len(states[index])
            states[index].append(theirs[0].to("cpu", copy=True))
            given = ours.states[index][None, end - theirs.shape[1] : end].to(theirs, copy=True)
            if arguments:
                return (given, *arguments[1:]), named
            return arguments, {**named, "hidden_states": given}

        def keep(_: nn.Module, __: object, out: Tensor) -> None:
            states[-1].append(out[0].to("cpu", copy=True))

        with ExitStack() as hooks:
            for index, layer in enumerate(self._decoder.layers[: len(states) - 1]):
                hook = layer.register_forward_pre_hook(partial(swap, index), with_kwargs=True)
                hooks.enter_context(hook)
            hooks.enter_context(self._decoder.norm.register_forward_hook(keep))
            self.logits(inputs, ours.tokens)
        return [torch.cat(steps) for steps in states]


def _loader(config: Any) -> Any:
    if type(config) in _AUTO.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return _AUTO.AutoModelForImageTextToText
    hears = type(config) in _AUTO.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    return _AUTO.AutoModelForSeq2SeqLM if hears else _AUTO.AutoModelForCausalLM
