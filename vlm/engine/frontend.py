"""The front's half of a model: all that turns messages into prompts."""

import logging

from vlm.checkpoint import Checkpoint
from vlm.engine.reply.chat_format import ChatFormat
from vlm.engine.request.intake import Intake
from vlm.engine.request.media import MediaOpener
from vlm.engine.request.raw import RawPrompts
from vlm.engine.request.sampling import SamplingDefaults
from vlm.engine.request.transcriber import Transcriber
from vlm.errors import LoadError
from vlm.models.registry import family_of
from vlm.processors.media.pictures import GpuDecoder
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.options import MediaOptions
from vlm.processors.prompt.template import Template
from vlm.wire import Ready

log = logging.getLogger("vlm")


class Frontend:
    """Needs only a checkpoint's small files, so it finds their faults before any weights come."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.family = checkpoint, family_of(checkpoint)
        if not self.family.checked:
            log.warning(
                "%s has not been compared with an independent implementation, or run with its "
                "real weights; check its answers before you rely on them",
                self.family.title,
            )
        try:
            self.processor = self.family.processor(checkpoint)
        except KeyError as error:
            raise LoadError(f"the config files in {checkpoint.folder} lack {error}") from None
        syntax, source = self.family.syntax, self.family.template(checkpoint)
        self.tokenizer = self.family.open_tokenizer(checkpoint)
        self.template = Template(checkpoint, self.tokenizer, source, syntax)
        self.eos_ids = self.family.eos_ids(checkpoint, self.tokenizer)
        self.chat_format = ChatFormat(syntax, self.template, self.tokenizer)

    def intake(
        self,
        limits: Ready,
        policy: MediaPolicy,
        gpu: bool,
        transcriber: str = "none",
        models: tuple[str, ...] = ("base",),
        pixel_bounds: MediaOptions | None = None,
        gpu_decoder: GpuDecoder | None = None,
    ) -> Intake:
        """Builds the steps from a request to a job, once the worker's `limits` are known."""
        generation = self.checkpoint.generation_config
        ban = self.family.syntax.ngram_ban(self.tokenizer.encode)
        defaults = SamplingDefaults(generation, self.eos_ids, limits.vocab_size, ban)
        opener = MediaOpener(
            self.processor,
            policy,
            limits,
            gpu,
            Transcriber(transcriber),
            lambda text: len(self.tokenizer.encode(text)),
            pixel_bounds or {},
            gpu_decoder,
        )
        template, processor = self.template, self.processor
        raw = RawPrompts(self.checkpoint, self.tokenizer, template, processor.placeholders.values())
        return Intake(template, processor, opener, defaults, self.chat_format, limits, models, raw)
