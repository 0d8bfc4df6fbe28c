"""How each family of models writes a thought and a call, as data.

A model's forms are found from its chat template, not from its name. To add a form of call, add a row here,
and its grammar under the same name in decoding/grammar/.
"""

# ruff: noqa: RUF001  DeepSeek's markers have fullwidth bars.

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from hicache.engine.server.chat.arguments import from_bare_keys, from_flagged_pairs, from_pairs

NAME = r"(?P<name>[\w.:-]{1,128})"


@dataclass(frozen=True)
class ThoughtForm:
    open: str
    close: str
    framing: tuple[str, ...] = ()
    """Markers around the answer, in a form whose reply is a row of messages."""
    in_content: bool = False
    """Whether an earlier thought stays in the prompt, though some templates read only the content."""


HARMONY = ThoughtForm(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    ("<|start|>assistant", "<|channel|>final<|message|>", "<|channel|>commentary<|message|>", "<|end|>"),
)
# By the marker that a family's template or vocabulary has.
THOUGHTS = {
    "<|channel|>": HARMONY,
    "<|channel>": ThoughtForm("<|channel>thought\n", "<channel|>"),
    "[THINK]": ThoughtForm("[THINK]", "[/THINK]", in_content=True),
    "<think>": ThoughtForm("<think>", "</think>"),
}

Reader: TypeAlias = Callable[[str, dict[str, Any]], str]
"""Turns arguments as the model wrote them into JSON, given the tool's schema."""


@dataclass(frozen=True)
class CallForm:
    """Calls end a reply. Each is a `head` and then its arguments, and all else among them is framing."""

    family: str
    example: str
    """A call with every marker of the form."""
    opening: str
    """The pattern of how the first call begins."""
    head: str
    """The pattern of what stands right before the arguments, with the tool's name."""
    gap: str = ""
    """The pattern of what parts text from the first call."""
    written: str = r'\{"KEY": 0\}'
    """The pattern of how a template writes the arguments {"KEY": 0}."""
    close: str = ""
    read: Reader | None = None
    """Arguments that are not JSON run up to `close`, and this reads them."""
    own_id: str | None = None
    """The pattern of an id that the model gives its call, in a form whose ids have nine characters."""
    leads: bool = False
    """Whether a call can only begin a message, which then holds no other."""
    spaced: bool = True
    """Whether its JSON always has a space after each comma and colon."""
    preamble: str = "%s"
    """How text stands before a call."""


HERMES = CallForm(
    "hermes",
    '<tool_call>\n{"name": "its name", "arguments": {"a parameter": "its value"}}\n</tool_call>',
    opening="<tool_call>",
    head=rf'(?<=<tool_call>\n)\{{"name": "{NAME}", "arguments": ',
    gap=r"\n?",
)
_DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>%s<｜tool▁call▁end｜><｜tool▁calls▁end｜>"


def _gemma(family: str, start: str, quote: str, end: str) -> CallForm:
    return CallForm(
        family,
        f"{start}call:its name{{a parameter:{quote}its value{quote}}}{end}",
        opening=start.replace("|", r"\|"),
        head=rf"call:{NAME}(?=\{{)",
        written=r"\{KEY:0\}",
        close=end,
        read=partial(from_bare_keys, quote),
    )


def _dsml(family: str, calls: str, space: str = "") -> CallForm:
    invoke, parameter = f"｜DSML｜{space}invoke", f"｜DSML｜{space}parameter"
    argument = f'<{parameter} name="%s" string="%s">%s</{parameter}>'
    return CallForm(
        family,
        f'<｜DSML｜{calls}>\n<{invoke} name="its name">\n{argument % ("a parameter", "true", "its value")}\n'
        f"</{invoke}>\n</｜DSML｜{calls}>",
        opening=f"<｜DSML｜{calls}>",
        head=f'<{invoke} name="{NAME}">',
        gap=r"\n{0,2}",
        written="\n" + argument % ("KEY", "false", "0"),
        close=f"\n</{invoke}>",
        read=partial(from_flagged_pairs, argument % ("(.*?)", "(true|false)", "(.*?)")),
    )


CALLS = (
    HERMES,
    CallForm(
        "qwen_xml",
        "<tool_call>\n<function=its name>\n<parameter=a parameter>\nits value\n</parameter>\n</function>\n"
        "</tool_call>",
        opening="<tool_call>",
        head=rf"<function={NAME}>",
        gap=r"\n{0,2}",
        written=r"\n<parameter=KEY>\n0\n</parameter>",
        close="\n</function>\n</tool_call>",
        read=partial(from_pairs, r"<parameter=([^\n]*?)>\n(.*?)\n</parameter>"),
    ),
    CallForm(
        "glm",
        "<tool_call>its name<arg_key>a parameter</arg_key><arg_value>its value</arg_value></tool_call>",
        opening="<tool_call>",
        head=rf"(?<=<tool_call>){NAME}(?=[\n<])",
        gap=r"\n?",
        written=r"\s*<arg_key>KEY</arg_key>\s*<arg_value>0</arg_value>\s*",
        close="</tool_call>",
        read=partial(from_pairs, r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
    ),
    _gemma("gemma", "<|tool_call>", '<|"|>', "<tool_call|>"),
    _gemma("functiongemma", "<start_function_call>", "<escape>", "<end_function_call>"),
    CallForm(
        "llama3",
        '<|python_tag|>{"name": "its name", "parameters": {"a parameter": "its value"}}',
        opening=r'(?:<\|python_tag\|>)?\{"name": "[\w.:-]{1,128}", "parameters": ',
        head=rf'(?:<\|python_tag\|>)?\{{"name": "{NAME}", "parameters": ',
        leads=True,
    ),
    CallForm(
        "mistral",
        '[TOOL_CALLS]its name[CALL_ID]its id[ARGS]{"a parameter": "its value"}',
        opening=r"\[TOOL_CALLS\]",
        head=rf"(?<=\[TOOL_CALLS\]){NAME}(?:\[CALL_ID\]\w{{9}})?\[ARGS\]",
        own_id=r"\[CALL_ID\](\w{9})",
    ),
    CallForm(
        "mistral_list",
        '[TOOL_CALLS][{"name": "its name", "arguments": {"a parameter": "its value"}}]',
        opening=r"\[TOOL_CALLS\]",
        head=rf'\{{"name": "{NAME}", "arguments": ',
        own_id=r'^, "id": "(\w{9})"',
    ),
    CallForm(
        "deepseek",
        _DEEPSEEK % 'its name<｜tool▁sep｜>{"a parameter": "its value"}',
        opening="<｜tool▁calls▁begin｜>",
        head=rf"(?<=<｜tool▁call▁begin｜>){NAME}<｜tool▁sep｜>",
        spaced=False,
    ),
    CallForm(
        "deepseek_r1",
        _DEEPSEEK % 'function<｜tool▁sep｜>its name\n```json\n{"a parameter": "its value"}\n```',
        opening="<｜tool▁calls▁begin｜>",
        head=rf"function<｜tool▁sep｜>{NAME}\n```json\n",
        spaced=False,
    ),
    _dsml("deepseek_v32", "function_calls"),
    _dsml("deepseek_v4", "tool_calls"),
    _dsml("deepseek_v41", " calls", " "),
    CallForm(
        "gpt_oss",
        "<|channel|>commentary to=functions.its name <|constrain|>json<|message|>"
        '{"a parameter": "its value"}',
        opening=r"(?:<\|channel\|>commentary)? to=functions\.",
        head=rf"(?:<\|channel\|>commentary)? to=functions\.{NAME}.{{0,48}}?<\|message\|>",
        leads=True,
        spaced=False,
        preamble="<|channel|>commentary<|message|>%s<|end|><|start|>assistant",
    ),
)
