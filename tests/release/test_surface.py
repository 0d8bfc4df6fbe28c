"""What a release promises is still there, and the engine and plugins need nothing else."""

import ast
import importlib
import re
from pathlib import Path

import pytest

from tests.release.surface import MODULES, surface

ROOT = Path(__file__).parents[2]


def test_the_surface_is_the_pinned_one():
    pinned, found = set(Path(__file__).with_name("surface.txt").read_text().splitlines()), set(surface())
    assert not sorted(pinned - found), "released programs use these; a signature may only gain defaults"
    assert not sorted(found - pinned), "these would be kept for good; if so, write surface.txt anew"


@pytest.mark.parametrize("package", ["engine", "plugins"])
def test_only_public_names_are_imported_by(package):
    private = []
    for file in sorted((ROOT / "hicache" / package).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                private += [(file.name, a.name) for a in node.names if a.name.startswith("hicache.")]
            elif isinstance(node, ast.ImportFrom) and re.match(rf"hicache(?!\.{package})", node.module):
                public = importlib.import_module(node.module).__all__ if node.module in MODULES else ()
                private += [(file.name, a.name) for a in node.names if a.name not in public]
    assert private == []
