"""Runs hicache-store in this process."""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from typer.testing import CliRunner

from hicache.admin import cli


def run(*arguments, given=None):
    """`given` is standard input."""
    with (
        CliRunner().isolation(given) as (out, err, _),
        mock.patch.object(sys, "argv", ["hicache-store", *map(str, arguments)]),
    ):
        with pytest.raises(SystemExit) as ended:
            cli.main()
        sys.stdout.flush()
        sys.stderr.flush()
        return SimpleNamespace(
            status=ended.value.code, out=out.getvalue().decode(), err=err.getvalue().decode()
        )


def stores(*arguments, status=0, given=None):
    result = run(*arguments, "--json", given=given)
    assert result.status == status, result.err
    return json.loads(result.out)["stores"]


def pages_by(kind, store):
    return {group[kind]: group["pages"] for group in store[f"{kind}s"]}
