"""The supported families. The front imports this, so it names recipes without importing them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from vlm.checkpoint import Checkpoint, Json
from vlm.errors import LoadError
from vlm.models.loading.schemes import scheme_of
from vlm.processors.base import Processor
from vlm.processors.families.deepseek_ocr import DeepseekOcrProcessor, ocr_template
from vlm.processors.families.gemma3 import Gemma3Processor
from vlm.processors.families.gemma4 import Gemma4Processor, Gemma4UnifiedProcessor
from vlm.processors.families.grok import grok_template, grok_tokenizer
from vlm.processors.families.internvl import InternVLProcessor
from vlm.processors.families.kimi_k25 import KimiK25Processor
from vlm.processors.families.kimi_vl import KimiProcessor
from vlm.processors.families.llama4 import Llama4Processor
from vlm.processors.families.llava import (
    LlavaNextProcessor,
    LlavaProcessor,
    OneVisionProcessor,
    template_with_bos,
)
from vlm.processors.families.minicpm_o import ResampledProcessor, template_as_chat_uses_it
from vlm.processors.families.minicpm_v import CanvasProcessor, MiniCPMProcessor
from vlm.processors.families.ocr import GlmOcrProcessor, PaddleOcrProcessor
from vlm.processors.families.phi4_multimodal import Phi4MultimodalProcessor, template_with_tools
from vlm.processors.families.pixtral import LightOnProcessor, PixtralProcessor
from vlm.processors.families.qwen2_audio import CHATML, QwenAudioProcessor, audio_template
from vlm.processors.families.qwen_vl import QwenProcessor
from vlm.processors.families.smolvlm import SmolProcessor
from vlm.processors.families.stamped import GlmProcessor, Qwen3Processor
from vlm.processors.families.vila import VilaProcessor, vila_template
from vlm.processors.prompt.tiktoken_file import QwenTiktokenTokenizer, TiktokenTokenizer
from vlm.processors.prompt.tokenizer import JsonTokenizer, LlamaTokenizer, Tokenizer
from vlm.processors.prompt.tokenizer_files import named_tokens
from vlm.processors.syntax import (
    deepseek,
    gemma,
    glm,
    gpt_oss,
    hunyuan,
    internvl,
    kimi,
    llama,
    minicpm,
    mistral,
    paddle,
    phi,
    qwen,
    smolvlm,
)
from vlm.processors.syntax.types import PLAIN, ReplySyntax


@dataclass(frozen=True)
class Family:
    """All that the front must know of a model family, and the name of its recipe."""

    title: str
    recipe: str  # a module in `families`, which builds its `decoder` and any `encoders`
    processor: Callable[[Checkpoint], Processor]
    end_tokens: tuple[str, ...]  # they end a turn, even where no config lists them
    syntax: ReplySyntax = PLAIN  # how it writes thinking, tool calls and boxes
    tokenizer: Callable[[Checkpoint, ReplySyntax, str], Tokenizer] = JsonTokenizer
    template: Callable[[Checkpoint], str] = lambda checkpoint: checkpoint.chat_template
    checked: bool = True  # against another implementation of the whole model

    def open_tokenizer(self, checkpoint: Checkpoint) -> Tokenizer:
        """Reads a checkpoint's tokenizer, with the family's control tokens set apart."""
        return self.tokenizer(checkpoint, self.syntax, self.template(checkpoint))

    def eos_ids(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> frozenset[int]:
        """Returns the tokens that end a reply."""
        # A fine-tune with a template of its own may name its end only in the tokenizer's config.
        named = named_tokens({"eos_token": checkpoint.tokenizer_config.get("eos_token")})
        ends = tokenizer.controls.keys() & {*self.end_tokens, *named}
        return checkpoint.eos_ids | {tokenizer.controls[name] for name in ends}


def _either(checkpoint: Checkpoint, syntax: ReplySyntax, template: str) -> Tokenizer:
    """Moonshot's text models have DeepSeek's architecture and Kimi's tokenizer."""
    has_json, has_ranks = (
        (checkpoint.folder / name).exists() for name in ("tokenizer.json", "tiktoken.model")
    )
    kind = TiktokenTokenizer if has_ranks and not has_json else JsonTokenizer
    return kind(checkpoint, syntax, template)


_CHATML, _GLM, _SMOL = ("<|im_end|>",), ("<|user|>", "<|observation|>"), ("<end_of_utterance>",)
_QWEN3_VL = Family("Qwen3-VL", "qwen3_vl", Qwen3Processor, _CHATML, qwen.QWEN3_VL)
_QWEN3_5 = Family("Qwen3.5", "qwen3_5", Qwen3Processor, _CHATML, qwen.QWEN3_5)
_GEMMA4 = Family(
    "Gemma 4", "gemma4", Gemma4Processor, ("<turn|>", "<|tool_response>"), gemma.GEMMA4
)
_LLAVA = Family(
    "LLaVA", "llava", LlavaProcessor, ("</s>", *_CHATML), PLAIN, LlamaTokenizer, template_with_bos
)
_PIXTRAL = Family("Pixtral", "pixtral", PixtralProcessor, ("</s>",), mistral.MISTRAL)
_INTERNVL = Family("InternVL", "internvl", InternVLProcessor, _CHATML, internvl.INTERNVL)
_LLAMA4 = Family("Llama 4", "llama4", Llama4Processor, ("<|eot|>", "<|eom|>"), llama.LLAMA4)
_HUNYUAN = Family("Hunyuan", "hunyuan", Processor, ("<|eos|>",), hunyuan.HUNYUAN)
_PHI = Family("Phi-3 and Phi-4", "phi", Processor, ("<|end|>", *_CHATML), PLAIN, LlamaTokenizer)
_GLM4V = Family("GLM-4.1V", "glm4v", GlmProcessor, _GLM, glm.GLM)
_MINICPM_V = Family("MiniCPM-V-4.6", "minicpm_v", MiniCPMProcessor, _CHATML, minicpm.MINICPM_4_6)
_MINICPM_O = Family(
    "MiniCPM-o",
    "minicpm_o",
    ResampledProcessor,
    (*_CHATML, "<|endoftext|>", "<|eot_id|>", "<|tts_eos|>"),
    minicpm.MINICPM,
    template=template_as_chat_uses_it,
)
_VILA = Family(
    "VILA 1.5 and NVILA",
    "vila",
    VilaProcessor,
    ("</s>", "<|eot_id|>", *_CHATML),
    PLAIN,
    LlamaTokenizer,
    vila_template,
)
_DEEPSEEK_OCR = Family(
    "DeepSeek-OCR",
    "deepseek_ocr",
    DeepseekOcrProcessor,
    (),
    deepseek.DEEPSEEK_OCR,
    template=ocr_template,
)

FAMILIES = {
    "qwen2_vl": Family("Qwen2-VL", "qwen2_vl", QwenProcessor, _CHATML, qwen.QWEN2_VL),
    "qwen2_5_vl": Family("Qwen2.5-VL", "qwen2_5_vl", QwenProcessor, _CHATML, qwen.QWEN2_5_VL),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": replace(_QWEN3_VL, title="Qwen3-VL-MoE"),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": replace(_QWEN3_5, title="Qwen3.5-MoE"),
    "gemma3": Family("Gemma 3", "gemma3", Gemma3Processor, ("<end_of_turn>",), gemma.GEMMA3),
    "gemma4": _GEMMA4,
    "gemma4_unified": replace(_GEMMA4, title="Gemma 4 12B", processor=Gemma4UnifiedProcessor),
    "glm4v": _GLM4V,
    "glm4v_moe": replace(_GLM4V, title="GLM-4.5V"),
    "kimi_vl": Family(
        "Kimi-VL", "kimi_vl", KimiProcessor, _CHATML, kimi.KIMI_VL, TiktokenTokenizer
    ),
    "kimi_k25": Family("Kimi-K2.5", "kimi_k25", KimiK25Processor, _CHATML, kimi.KIMI_K25, _either),
    "qwen2_audio": Family(
        "Qwen2-Audio", "qwen2_audio", QwenAudioProcessor, _CHATML, template=audio_template
    ),
    "llava": _LLAVA,
    "llava_next": replace(_LLAVA, title="LLaVA-NeXT", processor=LlavaNextProcessor),
    "llava_onevision": replace(_LLAVA, title="LLaVA-OneVision", processor=OneVisionProcessor),
    "pixtral": _PIXTRAL,
    "mistral3": replace(_PIXTRAL, title="Mistral 3"),
    "lighton_ocr": Family("LightOnOCR", "pixtral", LightOnProcessor, _CHATML),
    "internvl": _INTERNVL,
    "internvl_chat": replace(_INTERNVL, title="InternVL as its makers store it"),
    "interns1": replace(_INTERNVL, title="Intern-S1"),
    "llama4": _LLAMA4,
    "phi4mm": Family(
        "Phi-4-multimodal",
        "phi4_multimodal",
        Phi4MultimodalProcessor,
        ("<|end|>",),
        phi.PHI4,
        template=template_with_tools,
    ),
    "minicpmo": _MINICPM_O,
    "minicpmv": replace(_MINICPM_O, title="MiniCPM-V 2.5 to 4.5"),
    "minicpmv4_6": _MINICPM_V,
    "minicpmv4_7": replace(_MINICPM_V, title="MiniCPM-V-4.7", processor=CanvasProcessor),
    "llava_llama": _VILA,
    "vila": replace(_VILA, title="NVILA with its remote code"),
    "idefics3": Family("SmolVLM", "smolvlm", SmolProcessor, _SMOL, smolvlm.SMOLVLM),
    "smolvlm": Family("SmolVLM2", "smolvlm", SmolProcessor, _SMOL, smolvlm.SMOLVLM),
    "deepseek_vl_v2": _DEEPSEEK_OCR,
    "unlimited-ocr": replace(_DEEPSEEK_OCR, title="Unlimited-OCR", syntax=deepseek.UNLIMITED_OCR),
    "glm_ocr": Family("GLM-OCR", "glm_ocr", GlmOcrProcessor, _GLM, glm.GLM_OCR),
    "paddleocr_vl": Family(
        "PaddleOCR-VL", "paddleocr_vl", PaddleOcrProcessor, (), paddle.PADDLE_OCR, LlamaTokenizer
    ),
    "llama": Family(
        "Llama", "backbones", Processor, ("<|eot_id|>", "<|eom_id|>"), llama.LLAMA, LlamaTokenizer
    ),
    "mistral": Family("Mistral", "backbones", Processor, ("</s>",), mistral.MISTRAL),
    "ministral3": Family("Ministral 3 text", "backbones", Processor, ("</s>",), mistral.MISTRAL),
    "llama4_text": replace(
        _LLAMA4, title="Llama 4 text", recipe="llama4_text", processor=Processor
    ),
    "qwen": Family(
        "Qwen",
        "qwen1",
        Processor,
        (*_CHATML, "<|endoftext|>"),
        PLAIN,
        QwenTiktokenTokenizer,
        lambda checkpoint: checkpoint.chat_template_or(CHATML),
    ),
    "qwen2": Family("Qwen2", "backbones", Processor, _CHATML),
    "qwen2_moe": Family("Qwen2-MoE", "backbones", Processor, _CHATML),
    "qwen3": Family("Qwen3", "backbones", Processor, _CHATML, qwen.QWEN3),
    "qwen3_moe": Family("Qwen3-MoE", "backbones", Processor, _CHATML, qwen.QWEN3),
    "qwen3_5_text": Family("Qwen3.5 text", "qwen3_5_text", Processor, _CHATML, qwen.QWEN3_5),
    "qwen3_5_moe_text": Family(
        "Qwen3.5-MoE text", "qwen3_5_text", Processor, _CHATML, qwen.QWEN3_5
    ),
    "gemma3_text": Family(
        "Gemma 3 text", "gemma3_text", Processor, ("<end_of_turn>",), gemma.GEMMA3
    ),
    "gemma4_text": Family(
        "Gemma 4 text", "gemma4_text", Processor, ("<turn|>", "<|tool_response>"), gemma.GEMMA4
    ),
    "glm4_moe": Family("GLM-4-MoE", "backbones", Processor, _GLM, glm.GLM),
    "gpt_oss": Family("GPT-OSS", "gpt_oss", Processor, ("<|return|>", "<|call|>"), gpt_oss.GPT_OSS),
    "grok-2": Family(
        "Grok-2",
        "grok",
        Processor,
        ("<|separator|>", "<|eos|>"),
        tokenizer=grok_tokenizer,
        template=grok_template,
        checked=False,
    ),
    "hunyuan_v1_dense": _HUNYUAN,
    "hunyuan_v1_moe": replace(_HUNYUAN, title="Hunyuan-MoE"),
    "hunyuan": replace(_HUNYUAN, title="Hunyuan-A13B as first published"),
    "phi3": _PHI,
    "phimoe": replace(_PHI, title="Phi-MoE"),
    "deepseek_v2": Family("DeepSeek-V2", "backbones", Processor, ()),
    "deepseek_v3": Family(
        "DeepSeek-V3", "backbones", Processor, _CHATML, deepseek.DEEPSEEK_V3, _either
    ),
}


def kind_of(config: Json) -> object:
    """Return a config's key in `FAMILIES`: its `model_type`, unless it borrows another family's."""
    kind, vision = config.get("model_type"), config.get("vision_config") or {}
    if kind == "llava" and vision.get("model_type") == "pixtral":
        return "pixtral"
    if kind == "mistral3" and "LightOn" in str(config.get("architectures")):
        return "lighton_ocr"
    if kind == "git" and "Grok" in str(config.get("architectures")):
        return "grok-2"
    return kind


def family_of(checkpoint: Checkpoint) -> Family:
    """Find a checkpoint's family by its `model_type`. Raises LoadError if it has none."""
    kind = kind_of(checkpoint.config)
    if not isinstance(kind, str) or kind not in FAMILIES:
        supported = ", ".join(f"{family.title} ({name})" for name, family in FAMILIES.items())
        raise LoadError(f"the architecture {kind!r} is not supported; these are: {supported}")
    scheme_of(checkpoint)  # refuses what cannot be loaded, before any weights are fetched
    return FAMILIES[kind]


def default_model(gpu_memory: int) -> str:
    """The model that is loaded where none is named, by the bytes of GPU memory that it may use."""
    gibibytes = gpu_memory / 2**30
    if gibibytes >= 21:
        return "Qwen/Qwen2.5-VL-7B-Instruct"
    if gibibytes >= 14:
        return "Qwen/Qwen3-VL-4B-Instruct"
    return "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


# For cards under 14 GiB: the GiB from which each has a useful context, best model first.
BETTER_MODELS = {
    "Qwen/Qwen3-VL-4B-Instruct": 11.3,
    "Qwen/Qwen2.5-VL-3B-Instruct": 9.5,
    "Qwen/Qwen3-VL-2B-Instruct": 6.0,
    "HuggingFaceTB/SmolVLM2-500M-Video-Instruct": 3.0,
}


def better_model(gpu_memory: int) -> str | None:
    """Names the best model that would fit, with its command, where that is not the default."""
    best = next((name for name, gib in BETTER_MODELS.items() if gpu_memory >= gib * 2**30), None)
    if best is None or gpu_memory >= 14 * 2**30:
        return None
    return f"this card has room for a better model than the default: vlm serve --model {best}"
