"""Judges a text on three counts in parallel. The text is computed once, for all six calls.

Run it with a model's name, or with the URL of a hicache-serve.
"""

import sys

from hicache import lang

COUNTS = {" an essay": ["clarity", "logic", "evidence"], " a story": ["plot", "characters", "style"]}
GRADE = " [A-D][+-]?"
ESSAY = (
    "Cities should plant more trees. A shaded street stays several degrees cooler in summer, so people walk "
    "more and spend less on cooling. Roots soak up rain that would otherwise flood the drains. Trees do cost "
    "money to water and prune, but far less than the pipes and power that they save."
)


@lang.function
def judge(s, text, max_tokens=24):
    s += lang.user(f"{text}\n\nIs that an essay or a story?")
    s += lang.assistant("It is" + lang.select("kind", list(COUNTS)) + ".")
    counts = COUNTS[s["kind"]]

    branches = s.fork(len(counts))
    for branch, count in zip(branches, counts, strict=True):
        branch += lang.user(f"Judge its {count} in one sentence.")
        branch += lang.assistant(lang.gen("verdict", max_tokens=max_tokens, stop="\n"))
    verdicts = {count: texts["verdict"] for count, texts in zip(counts, branches.join(), strict=True)}

    notes = "\n".join(f"On {count}: {verdict}" for count, verdict in verdicts.items())
    s += lang.user(f"{notes}\nSum that up, and give a grade from A to D.")
    s += lang.assistant(
        lang.gen("summary", max_tokens=max_tokens, stop="\n") + "\nGrade:" + lang.gen("grade", regex=GRADE)
    )
    return {**verdicts, "summary": s["summary"], "grade": s["grade"].strip()}


if __name__ == "__main__":
    source = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    with (lang.Remote if "://" in source else lang.Local)(source) as backend:
        state = judge.run(backend, ESSAY)
    for name, text in state.result.items():
        print(f"{name}: {text}")
