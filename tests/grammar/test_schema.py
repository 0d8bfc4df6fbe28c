import json
import random
import re

import jsonschema
import pytest

from hicache import InputError
from hicache.engine.decoding.grammar.compiler import to_ebnf
from tests.grammar.rig import accepts, compiled, random_text
from tests.grammar.schemas import INTEGER, MODELS, NUMBER, SCHEMAS, formatted, matching, record, text, whole

TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
VALUES = [0, 1, 2.5, -3, "a", "ab", "é", True, None, [], [1], {}, {"a": 1}]
TREE = record(children={"type": "array", "items": {"$ref": "#"}})


def random_schema(rng, depth):
    def below():
        return random_schema(rng, depth - 1) if rng.random() < 0.95 else rng.random() < 0.7

    plain = {
        "enum": rng.sample(VALUES, 3),
        "const": rng.choice(VALUES),
        "multipleOf": rng.choice([1, 2, 0.5]),
        "pattern": rng.choice(["^a+$", "^[^a]{2}", "b$", "a|^b", r"^\W\S?$", ".", r"^\D\s$", "^(ab)+$"]),
        "required": rng.sample("abc", rng.randint(0, 3)),
    }
    for name in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        plain[name] = rng.choice([-5, -0.1, 0, 1e-7, 0.25, 1, 10, 1e17])
    for name in ("Length", "Items", "Properties"):
        plain |= {f"min{name}": rng.randint(0, 3), f"max{name}": rng.randint(0, 3)}
    schema = dict(rng.sample(list(plain.items()), rng.randint(0, 2)))
    if rng.random() < 0.5:
        schema["type"] = rng.sample(TYPES, rng.randint(1, 2))
    single, several = (
        ["items", "additionalProperties", "propertyNames"],
        ["prefixItems", "allOf", "anyOf", "oneOf"],
    )
    for name in rng.sample([*single, *several, "properties", "$ref"], rng.randint(0, 2) if depth else 0):
        if name == "properties":
            schema[name] = {key: below() for key in rng.sample("abc", 2)}
        elif name == "$ref":
            schema[name] = "#/$defs/shared"
        else:
            schema[name] = below() if name in single else [below() for _ in range(rng.randint(1, 3))]
    return schema


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_text_of_a_bounded_schema_ends_and_is_valid(name):
    grammar, rng = compiled("schema", SCHEMAS[name]), random.Random(0)
    for hurry in (0, 0.1, 0.5):
        written = random_text(grammar, rng, hurry=hurry)
        checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
        jsonschema.validate(json.loads(written), SCHEMAS[name], format_checker=checker)
        for model in (model for model in MODELS if model.__name__ == name):
            model.model_validate_json(written)


def test_subschemas_that_are_alike_share_their_rules():
    one, many = (record(**{f"list{i}": SCHEMAS["invoice"] for i in range(count)}) for count in (1, 40))
    assert to_ebnf("schema", many).count("::=") < to_ebnf("schema", one).count("::=") + 45


def test_a_random_schema_is_refused_or_gives_only_valid_texts():
    checked = 0
    for seed in range(150):
        rng = random.Random(seed)
        schema = random_schema(rng, 2) | {"$defs": {"shared": random_schema(rng, 0)}}
        try:
            grammar = compiled("schema", schema)
        except InputError:
            continue
        for written in filter(None, (random_text(grammar, rng, most=100) for _ in range(3))):
            assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(written)), (schema, written)
            checked += 1
    assert checked > 200


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (
            SCHEMAS["patch"],
            ["{}", '{"age": 5}', '{"name": "", "active": true}'],
            ['{, "age": 5}', '{"age":  5}'],
        ),
        (TREE, ['{"children": [{"children": []}, {"children": []}]}'], ['{"children": [{}]}']),
        ({"type": "object"}, ['{"a": [1.5e3, {"b": null}], "é": "\\n\\u00e9"}'], ["[]", '{"a": "\\ud800"}']),
        (text(3), ['"東京é"', '""'], ['"abcd"', '"\t"', '"\\"']),
        (matching("^[a-z]+$", maxLength=3), ['"abc"'], ['"abcd"', '""']),
        (matching(r'^"[\w ]+$', maxLength=200), [f'"\\"{"a" * 199}"'], [f'"\\"{"a" * 200}"', '"\\"é"']),
        (matching("^https://"), ['"https://a.b"'], ['"http://a.b"', '"https://""']),
        (INTEGER, ["-12", "0"], ["01", "1.0", "1" * 19]),
        (NUMBER, ["-1.5e-7"], ["1e999", "1.", "NaN"]),
        (SCHEMAS["bare_number"], ["0.999999", "-0.5", "0"], ["1", "-1.0"]),
        (whole(-10, 10, multipleOf=5), ["-10", "0", "5"], ["3", "15"]),
        (formatted("date"), ['"2024-02-29"'], ['"2023-02-29"', '"2024-04-31"']),
        ({"allOf": [INTEGER, {"minimum": 3}]}, ["3"], ["2", '"a"']),
        ({"$ref": "#/$defs/n", "maximum": 3, "$defs": {"n": INTEGER}}, ["3"], ["4"]),
        ({"type": "string", "enum": ["a", 1]}, ['"a"'], ["1"]),
        ({"type": "object", "required": ["a"]}, ['{"a": 1}'], ["{}"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_allows_its_values_and_no_others(schema, valid, invalid):
    grammar = compiled("schema", schema)
    assert [written for written in valid + invalid if accepts(grammar, written)] == valid


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "text"}, ".type is 'text', which JSON Schema forbids"),
        (matching("(a"), ".pattern is '(a', which"),
        (matching(r"(a)\1"), r".pattern is '(a)\\1', but a backreference"),
        (matching("^(ab)+$", maxLength=5), ".pattern is not supported beside these length limits"),
        ({"not": INTEGER}, ".not is not supported"),
        ({"type": "array", "uniqueItems": True}, ".uniqueItems is not supported"),
        ({"type": "integer", "multipleOf": 3}, ".multipleOf is supported once"),
        ({"oneOf": [INTEGER, NUMBER]}, ".oneOf[1] may overlap"),
        ({"$ref": "other.json#/a"}, ".$ref is 'other.json#/a'; it must point into this schema"),
        ({"$ref": "#/$defs/missing"}, ".$ref is '#/$defs/missing'"),
        ({"$ref": "#"}, " allows no value, as it always contains itself"),
        (whole(5, 4), " allows no value"),
        (text(2, minLength=3), ".minLength allows no value"),
        ({"type": "array", "minItems": 10**9}, ".minItems is 1000000000; give at most"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_enforced_is_refused_by_its_path(part, message):
    with pytest.raises(InputError, match=f"^{re.escape(f'schema.properties.a{message}')}"):
        compiled("schema", record(a=part))
