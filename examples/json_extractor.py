"""Extracts a record from each of several texts, in one batch. Every reply is valid against the schema.

Run it with a model's name, or with the URL of a hicache-serve. It needs the extra named grammar.
"""

import sys
from typing import Literal

from pydantic import BaseModel, Field

from hicache import lang

TEXTS = [
    "Lisbon, the capital of Portugal, lies on Europe's Atlantic coast and has 545000 people.",
    "With 1460000 people, Kyoto is one of the oldest cities of Japan, in Asia.",
]


class City(BaseModel):
    name: str = Field(max_length=24)
    country: str = Field(max_length=24)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]
    population: int = Field(ge=0, le=50_000_000)


@lang.function
def extract(s, text):
    s += lang.system("Give the city's name, country, continent and population as JSON.")
    s += lang.user(text)
    s += lang.assistant(lang.gen("city", schema=City))
    return City.model_validate_json(s["city"])


if __name__ == "__main__":
    source = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    with (lang.Remote if "://" in source else lang.Local)(source) as backend:
        for state in extract.run_batch(backend, [{"text": text} for text in TEXTS]):
            print(state.result.model_dump_json())
