"""Fits a request to what one model's chat template takes, and says what its reply may hold."""

from dataclasses import dataclass, replace
from typing import Any

from vlm.engine.reply.parser import ReplyFormat
from vlm.engine.reply.tools import Toolbox, spelled_out, toolbox
from vlm.engine.request.decode import ChatRequest
from vlm.engine.request.options import TemplateOptions, Tool
from vlm.errors import InvalidInput
from vlm.processors.messages import Conversation
from vlm.processors.prompt.template import Template
from vlm.processors.prompt.tokenizer import Tokenizer
from vlm.processors.syntax.borrowed import BORROWED_CALLS, BORROWED_THINKING
from vlm.processors.syntax.types import GENERIC_CALLS, GENERIC_PAGES, ReplySyntax

# The thinking budget, in tokens, that each effort stands for where the template takes no effort.
_BUDGETS: dict[str, int | None] = {"none": 0, "minimal": 256, "low": 1024, "medium": 8192}
_BUDGETS |= dict.fromkeys(["high", "xhigh", "max"])


@dataclass(frozen=True)
class Settings:
    """How a request's wishes about thinking, and its template settings, are met."""

    variables: dict[str, Any]  # for the template
    thinking_budget: int | None
    unused: list[str]  # the fields that cannot have any effect on this model


class ChatFormat:
    """A family's reply syntax, narrowed to what one checkpoint's template and tokenizer have."""

    def __init__(self, syntax: ReplySyntax, template: Template, tokenizer: Tokenizer) -> None:
        self.syntax, self._variables = syntax, template.variables
        sign = syntax.pages.sign
        self.pages = syntax.pages if not sign or len(tokenizer.encode(sign)) == 1 else GENERIC_PAGES
        self.adds_space = tokenizer.adds_space
        blocks = dict.fromkeys([syntax.thinking, *BORROWED_THINKING])
        used = [each for each in blocks if each.opener in template.source]
        self._thinking = tuple(dict.fromkeys([*used, *blocks]))  # the model's own comes first
        self._thinks = syntax.thinks or bool(used)
        self._channels = syntax.channels if syntax.thinking in used else None
        wraps = syntax.spells_answer or syntax.answer.opener in tokenizer.controls
        self._answer = syntax.answer if wraps else None
        self._has_tools = "tools" in template.variables
        # A model that was not trained to call tools would repeat its first call for ever.
        self._trained = self._has_tools or GENERIC_CALLS.opener in tokenizer.controls
        known = dict.fromkeys([*syntax.calls, *BORROWED_CALLS])
        written = (each for each in known if self._has_tools and each.sign in template.source)
        own = next(written, GENERIC_CALLS)
        others = (replace(each, bare=each.bare and own.bare) for each in known if each != own)
        self._calls = (own, *others)

    @property
    def template_options(self) -> list[str]:
        """The `chat_template_kwargs` that this template reads."""
        return [name for name in TemplateOptions.__annotations__ if name in self._variables]

    def tools(self, request: ChatRequest) -> Toolbox | None:
        """Returns the calls that the reply may make, if any."""
        tools = toolbox(request, self._trained)
        return replace(tools, several=False) if tools and self._calls[0].between is None else tools

    def conversation(self, request: ChatRequest, tools: Toolbox | None) -> Conversation:
        """Returns the messages and variables for the template."""
        messages, continues = request.messages, request.continue_final_message
        if continues and (messages[-1].role != "assistant" or "tool_calls" in messages[-1].fields):
            problem = "continue_final_message needs an assistant's text as the last message"
            raise InvalidInput(problem, "continue_final_message")
        if request.add_generation_prompt == continues:
            problem = "add_generation_prompt must be the opposite of continue_final_message"
            raise InvalidInput(problem, "add_generation_prompt")
        variables, shown = self.settings(request).variables, request.tools if tools else []
        if not self._has_tools:
            messages = spelled_out(messages, shown)
        elif shown:
            variables["tools"] = [*map(self._completed, shown)]
        return Conversation(messages, variables, continues)

    def _completed(self, tool: Tool) -> dict[str, Any]:
        function: dict[str, Any] = dict(tool["function"])
        for name, default in self.syntax.function_defaults.items():
            function[name] = function.get(name) or default
        return {**tool, "function": function}

    def settings(self, request: ChatRequest) -> Settings:
        """Meets each wish through the template if it can, and else by a thinking budget."""
        given = request.chat_template_kwargs or {}
        variables: dict[str, Any] = {k: v for k, v in given.items() if v is not None}
        budget, unused = request.thinking_token_budget, []
        if budget is not None and not self._thinks:
            unused.append("thinking_token_budget")
        for name in sorted(variables.keys() - self._variables):
            value, path = variables.pop(name), ("chat_template_kwargs", name)
            if name == "enable_thinking" and self._thinks:
                budget = budget if value else 0
            elif value and name in ("enable_thinking", "add_vision_id"):
                raise InvalidInput.at(path, f"this model's chat template has no setting {name}")
            else:
                unused.append(".".join(path))

        if (effort := request.reasoning_effort) is not None:
            if effort not in _BUDGETS:
                problem = f"it must be one of {', '.join(_BUDGETS)}"
                raise InvalidInput.at(("reasoning_effort",), problem)
            if effort == "none" and given.get("enable_thinking"):
                problem = '"none" turns thinking off, but enable_thinking turns it on'
                raise InvalidInput.at(("reasoning_effort",), problem)
            if switch := "enable_thinking" in self._variables:
                variables.setdefault("enable_thinking", effort != "none")
            if "reasoning_effort" in self._variables and effort in self.syntax.efforts:
                variables.setdefault("reasoning_effort", self.syntax.efforts[effort])
            elif self._thinks and budget is None and not (switch and effort == "none"):
                budget = _BUDGETS[effort]
            elif not (self._thinks or switch):
                unused.append("reasoning_effort")
        return Settings(variables, budget if self._thinks else None, unused)

    def reply_format(
        self, conversation: Conversation, ending: str, tools: Toolbox | None, has_form: bool
    ) -> ReplyFormat:
        """Returns what the reply may hold, after a prompt whose text ends with `ending`.

        A free reply is read for every spelling that the model may fall into. If the answer
        `has_form`, or a grammar holds its calls, only the model's own spelling counts.
        """
        calls = self._calls if tools else ()
        if tools and (has_form or tools.enforced):
            # A grammar's lexer cannot tell a call with no opener from an answer in JSON.
            calls = (replace(calls[0], bare=calls[0].bare and (tools.required or not has_form)),)
        form = ReplyFormat(answer=self._answer, tools=tools, calls=calls)

        blocks, continues, ending = self._thinking, conversation.continues, ending.rstrip()
        if self._channels and not continues:  # a message that is continued is an answer
            return replace(form, thinking=(self.syntax.thinking,), channels=self._channels)
        begun = "".join(p for p in conversation.messages[-1].parts if isinstance(p, str))
        for block in blocks:
            left_open = continues and begun.rfind(block.opener) > begun.rfind(block.closer)
            if left_open or ending.endswith(block.opener):
                return replace(form, thinking=(block,), in_thinking=True)
        if continues or ending.endswith(tuple(block.closer for block in blocks)):
            return form
        if has_form or (tools and tools.required):
            may_think = self._thinks and conversation.variables.get("enable_thinking") is not False
            blocks = blocks[:1] if may_think else ()
        return replace(form, thinking=blocks)
