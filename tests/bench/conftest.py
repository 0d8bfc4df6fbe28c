from tests.bench.traffic import command  # noqa: F401
