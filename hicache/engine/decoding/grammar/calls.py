"""How a model writes calls to tools, and the grammar that holds it to that."""

import json
from typing import TYPE_CHECKING, Any

from hicache.engine.decoding.grammar.regex import literal, repeat

if TYPE_CHECKING:
    from hicache.engine.decoding.grammar.schema import Rules

# A call is OPEN NAME "its name" ARGUMENTS {its arguments} CLOSE, and a newline parts it from the next.
OPEN, NAME, ARGUMENTS, CLOSE = "<tool_call>", '\n{"name": ', ', "arguments": ', "}\n</tool_call>"
MAX_CALLS = 16


def calls_ebnf(
    rules: "Rules", tools: dict[str, Any], only: str | None, required: bool, parallel: bool, otherwise: Any
) -> str:
    ways = []
    for i, (name, schema) in enumerate(tools.items()):
        if only in (None, name):
            arguments = rules.add(schema, f"tools[{i}].function.parameters", only_objects=True)
            ways.append(f"{literal(json.dumps(name) + ARGUMENTS)} {arguments}")
    call = rules.rule(f"{literal(NAME)} ({' | '.join(ways)}) {literal(CLOSE)}")
    another = rules.rule(literal("\n" + OPEN) + f" {call}")
    calls = rules.rule(f"{call} {repeat(another, 0, MAX_CALLS - 1 if parallel else 0)}")
    if required:
        return rules.text(f"{literal(OPEN)} {calls}")
    if otherwise is not None:
        return rules.text(f"{literal(OPEN)} {calls} | {rules.add(otherwise, 'schema')}")
    return rules.text(f"TagDispatch(({literal(OPEN)}, {calls}), loop_after_dispatch=false)")
