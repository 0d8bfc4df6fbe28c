"""Small generated traces, and a way to run hicache-bench on them."""

import itertools
import json
import random
import sys

import pytest

from hicache.bench import cli


def request(time_s, ids, *, block=512, extra=0, **fields):
    """A record of whole blocks, and `extra` tokens of one more."""
    return {
        "timestamp": round(time_s * 1000),
        "input_length": len(ids) * block + extra,
        "output_length": 10,
        "hash_ids": [*ids, -1] if extra else list(ids),
        **fields,
    }


def chats(count=40, seed=0, block=512):
    """Conversations that grow at each turn, and now and then go back a few blocks."""
    rng, ids, records = random.Random(seed), itertools.count(), []
    for _ in range(count):
        time_s, blocks = rng.uniform(0, 4 * count), [next(ids)]
        for _ in range(rng.randint(1, 6)):
            if rng.random() < 0.2:
                del blocks[max(1, len(blocks) - 2) :]
            blocks += itertools.islice(ids, rng.randint(1, 4))
            records.append(request(time_s, blocks, block=block, extra=rng.randrange(block)))
            time_s += rng.uniform(1, 30)
    return sorted(records, key=lambda record: record["timestamp"])


def save(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command, and returns its JSON or, if it must refuse, its message."""

    def run(line, refused=False):
        monkeypatch.setattr(sys, "argv", ["hicache-bench", *line.split(), "--json", f"{tmp_path}/out.json"])
        with pytest.raises(SystemExit) as end:
            cli.main()
        run.out, run.err = capsys.readouterr()
        assert end.value.code == (2 if refused else 0), run.err
        return run.err.splitlines()[-1] if refused else json.loads((tmp_path / "out.json").read_text())

    return run
