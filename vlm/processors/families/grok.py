"""Grok-2's tokenizer and chat format. Its checkpoint has no tokenizer.json and no template."""

from vlm.checkpoint import Checkpoint, Json
from vlm.errors import LoadError
from vlm.processors.prompt.tiktoken_file import TiktokenTokenizer
from vlm.processors.prompt.tokenizer import JsonTokenizer, Tokenizer
from vlm.processors.prompt.tokenizer_files import QWEN_PATTERN
from vlm.processors.syntax.types import ReplySyntax

_FILE = "tokenizer.tok.json"
_TEMPLATE = """\
{% for turn in messages %}
{{ "Human" if turn.role == "user" else turn.role | capitalize }}: \
{{ turn.content if turn.role == "assistant" else turn.content | trim }}<|separator|>

{% endfor %}
{{- "Assistant:" if add_generation_prompt }}"""


def grok_template(checkpoint: Checkpoint) -> str:
    """Return a fine-tune's or the caller's template if there is one, and otherwise ours."""
    return checkpoint.chat_template_or(_TEMPLATE)


def grok_tokenizer(checkpoint: Checkpoint, syntax: ReplySyntax, template: str) -> Tokenizer:
    """Open xAI's own file, or else a conversion of it."""
    if (checkpoint.folder / _FILE).exists():
        return _XaiTokenizer(checkpoint, syntax, template)
    if (checkpoint.folder / "tokenizer.json").exists():
        return JsonTokenizer(checkpoint, syntax, template)
    raise LoadError(
        f"{checkpoint.folder} has no {_FILE}; Grok-2 loads only from a folder that holds all its "
        "files, as `hf download xai-org/grok-2 --local-dir FOLDER` makes"
    )


class _XaiTokenizer(TiktokenTokenizer):
    """tiktoken's ranks as JSON, with each token as a list of bytes."""

    _file, _pattern = _FILE, QWEN_PATTERN  # which xAI calls V1

    def _ranks(self, checkpoint: Checkpoint) -> dict[bytes, int]:
        stored = checkpoint.json(_FILE)
        if (split := stored["word_split"]) != "V1":
            raise LoadError(f"{_FILE} has the word_split {split!r}, but only V1 is supported")
        self._pattern = stored.get("pat_str", self._pattern)
        self._special = {
            str(each["token"]): {"content": bytes(each["bytes"]).decode(), "special": True}
            for each in stored["special_tokens"]
        }
        return {bytes(each["bytes"]): each["token"] for each in stored["regular_tokens"]}

    def _added_tokens(self, checkpoint: Checkpoint, first: int) -> Json:
        return self._special
