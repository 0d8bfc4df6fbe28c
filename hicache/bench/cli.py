"""The hicache-bench program."""

import sys

from hicache.bench.planning.plan import plan
from hicache.bench.planning.replay import replay
from hicache.bench.store import store
from hicache.bench.workloads.multiturn import multiturn
from hicache.engine.options import new_program, run_program

program = new_program()
program.command()(multiturn)
program.command()(replay)
program.command()(plan)
program.command()(store)


@program.callback()
def _about() -> None:
    """Measure hicache. With no command, this is a short run of multiturn."""


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or (arguments[0].startswith("-") and arguments[0] != "--help"):
        arguments.insert(0, "multiturn")
    run_program(program, arguments)
