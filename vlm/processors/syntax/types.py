"""What a family declares about its replies. The parser and the grammar both follow it.

Each string is spelled as the family's template writes it. The grammar forces that spelling, and the
parser also takes other white space.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from vlm.inputs import NgramBan

Turn = dict[str, Any]  # a message, as a chat template takes it
Render = Callable[[list[Turn]], str]
# "regions" is Markdown in which each part follows its label and box.
PageMarkup = Literal["markdown", "regions", "doctags"]


@dataclass(frozen=True)
class Block:
    """The markers around one part of a reply."""

    opener: str
    closer: str


@dataclass(frozen=True)
class JsonArguments:
    """Arguments as one JSON object."""


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument between tags. Strings are bare and the rest is JSON, so types need a schema."""

    before_key: str
    after_key: str
    after_value: str


@dataclass(frozen=True)
class QuotedArguments:
    """Like compact JSON, but with bare keys in sorted order, and unescaped strings in `quote`."""

    quote: str


@dataclass(frozen=True)
class PythonArguments:
    """Keyword arguments, whose values are Python's literals. The call has the parentheses."""


Arguments = JsonArguments | TaggedArguments | QuotedArguments | PythonArguments


@dataclass(frozen=True)
class JsonCall:
    """A call as one JSON object, with the function's `name` and its arguments."""

    arguments_key: str
    id_key: str = ""  # the model may add an id of its own under this key


@dataclass(frozen=True)
class NamedCall:
    """A call as the function's name, followed by its arguments."""

    before_name: str
    after_name: str
    arguments: Arguments
    before_id: str = ""  # the model may add an id of its own after the name, behind this marker


@dataclass(frozen=True)
class CallSyntax:
    """One spelling of tool calls: `opener`, `lead`, calls with `between` among them, `end`."""

    sign: str  # a chat template that holds this text writes this spelling
    opener: str
    call: JsonCall | NamedCall
    lead: str = ""
    after_call: str = ""
    between: str | None = None  # None where a turn holds only one call
    end: str = ""
    closer: str = ""  # may follow `end`
    bare: bool = False  # calls that start the reply need no opener

    @property
    def bare_start(self) -> str:
        """The first character of calls that have no opener."""
        return self.lead[:1] or "{"

    @property
    def arguments(self) -> Arguments:
        """How it writes a call's arguments."""
        return self.call.arguments if isinstance(self.call, NamedCall) else JsonArguments()

    @property
    def markers(self) -> list[str]:
        """All the fixed text of its calls."""
        texts = [self.opener, self.lead, self.after_call, self.between or "", self.end, self.closer]
        if isinstance(call := self.call, NamedCall):
            texts += [call.before_name, call.after_name, call.before_id]
            texts += vars(call.arguments).values()
        return texts


# Any model is taught this spelling in its prompt, if its template has no tools of its own.
GENERIC_CALLS = CallSyntax(
    sign="<tool_call>",
    opener="<tool_call>",
    lead="\n",
    call=JsonCall("arguments"),
    after_call="\n</tool_call>",
    between="\n<tool_call>\n",
)
GENERIC_RESULT = Block("<tool_response>", "</tool_response>")
GENERIC_THINKING = Block("<think>", "</think>")


@dataclass(frozen=True)
class Channels:
    """A reply as a run of messages. Each one's header names its channel, and any recipient.

    The prompt ends with the first message's `start`. A message to a function is a call.
    """

    start: str
    before_name: str  # of the channel
    before_text: str  # ends the header
    end: str  # of a message that another follows
    thinking: str  # these three are channels' names
    remarks: str  # to the user, before a call
    answer: str
    before_recipient: str
    before_function: str  # in a recipient

    @property
    def between(self) -> str:
        """What parts two messages."""
        return self.end + self.start

    def header(self, channel: str) -> str:
        """Returns what follows `start` in a message that has no recipient."""
        return self.before_name + channel + self.before_text


@dataclass(frozen=True)
class Boxes:
    """How to read the numbers of boxes and points."""

    unit: Literal["pixels", "thousandths", "fractions"] = "pixels"  # pixels of the resized picture
    y_first: bool = False  # in a list of numbers
    label_opener: str = "<ref>"  # the words after it name the boxes that follow


@dataclass(frozen=True)
class TablePrompts:
    """How to ask about tables alone. The answers are in the page's markup."""

    find: str  # for the boxes of a page's tables
    read: str  # for a table that has been cut out
    tile: int  # the side of the squares in which the model takes a picture, in pixels
    tiles: tuple[int, ...]  # how many go along such a table, in each reading of it


@dataclass(frozen=True)
class PageSyntax:
    """How to ask for the text of a whole page, and the markup that it comes in."""

    prompt: str
    markup: PageMarkup = "markdown"
    options: Mapping[str, Any] = field(default_factory=dict)  # of the request
    sign: str | None = None  # only those of the family's checkpoints with this token read so
    tables: TablePrompts | None = None  # with these, a page's tables are mended


GENERIC_PAGES = PageSyntax(
    "Transcribe this page as Markdown, in reading order and in its own language. Use # for "
    "headings, Markdown tables for tables, fenced blocks for code, and LaTeX between $ or $$ for "
    "formulas. Copy all the text exactly. Do not summarize, describe pictures or add any comment.",
    options={"reasoning_effort": "none"},
)


def _as_given(turns: list[Turn], render: Render, source: str) -> str:
    return render(turns)


@dataclass(frozen=True)
class ReplySyntax:
    """How one family writes its replies. The defaults suit most fine-tunes of any family."""

    thinking: Block = GENERIC_THINKING
    thinks: bool = False  # it may start to think unprompted, even if its template never does
    # OpenAI's `reasoning_effort` to the template's, where the template reads one.
    efforts: Mapping[str, str] = field(default_factory=dict)
    answer: Block = Block("<answer>", "</answer>")  # removed, if the tokenizer has these tokens
    spells_answer: bool = False  # it writes that block though the tokenizer lacks them
    calls: tuple[CallSyntax, ...] = ()  # GENERIC_CALLS is the last resort of every family
    channels: Channels | None = None  # if set, `thinking` and `calls` are spelled as its messages
    # The fields of a tool's function that its template cannot do without.
    function_defaults: Mapping[str, Any] = field(default_factory=dict)
    boxes: Boxes = Boxes()
    pages: PageSyntax = GENERIC_PAGES
    # Gives the ban that its makers decode with. It is passed the tokenizer's `encode`.
    ngram_ban: Callable[[Callable[[str], list[int]]], NgramBan | None] = lambda encode: None
    # A regex of the added tokens that are plain text, in prompts and replies, even if special.
    content_tokens: str = "(?!)"
    # Renders the turns, for templates that need earlier calls or results in a shape of their own.
    # It is also given the template's source.
    render: Callable[[list[Turn], Render, str], str] = _as_given

    @property
    def markers(self) -> str:
        """All its fixed text, in which to look for a token's name."""
        calls = [text for each in (*self.calls, GENERIC_CALLS) for text in each.markers]
        blocks = self.thinking, self.answer, GENERIC_THINKING, GENERIC_RESULT
        return " ".join([*(f"{each.opener} {each.closer}" for each in blocks), *calls])


PLAIN = ReplySyntax()
