"""JSON schemas: what is written validates, and what cannot be enforced is refused."""

import itertools
import json
import random
import types

import jsonschema
import pytest

from dunnock import DunnockError
from support.constraining import BYTES, Pieces, accepts, allowed, constraint, walk

TOKENS = Pieces([*BYTES, '{"', '":', '",', '"}', '": "', "true", "00", "é", '\\"'])
TREE = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "$id": "urn:dunnock:tree",
    "type": "object",
    "properties": {"not": {"type": "boolean"}, "kids": {"type": "array", "items": {"$ref": "#"}}},
    "required": ["not"],
    "additionalProperties": False,
}
SCHEMAS = [
    True,
    TREE,
    {"type": "integer", "minimum": -17, "exclusiveMaximum": 240, "multipleOf": 7},
    {"type": "number", "exclusiveMinimum": -0.5, "maximum": 2.25},
    {"type": "string", "minLength": 2, "maxLength": 4, "title": "T", "deprecated": True},
    {"type": "string", "pattern": r'^[a-c"]+\d$'},
    {"anyOf": [{"type": "string", "format": each} for each in ("ipv4", "uuid")]},
    {"enum": [1, 12, 1.5, 'a"b', None, {"if": [True]}, "é\n🐦"]},
    {"prefixItems": [{"const": 1}, {"type": ["null", "string"]}], "items": False, "type": "array"},
    {"oneOf": [{"type": "integer"}, {"type": "array", "minItems": 1, "maxItems": 2}]},
    {"type": "object", "patternProperties": {"^x": {"type": "null"}}, "minProperties": 1},
    {
        "$defs": {"a/b": {"type": "integer", "minimum": 3}, "c": {"$anchor": "c", "maximum": 9}},
        "allOf": [{"$ref": "#/$defs/a~1b"}, {"$ref": "#c"}],
    },
    {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array",
        "items": [{"type": "null"}],
        "additionalItems": {"type": "boolean"},
    },
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_random_walks_validate(schema):
    start, generator = constraint(TOKENS, json_schema=schema), random.Random(0)
    kind = jsonschema.validators.validator_for(schema)
    validator = kind(schema, format_checker=kind.FORMAT_CHECKER)
    weights = [25 if piece[:1] in b'"]}<' else 1 for piece in TOKENS.pieces]
    walks = [walk(start, generator, TOKENS.end_token, 200, weights.__getitem__) for _ in range(25)]
    finished = list(filter(None, walks))
    assert len(finished) > 15
    for tokens in finished:
        validator.validate(json.loads(TOKENS.decode(tokens)))


def test_text_and_any_mapping_are_read_alike():
    saved = "\ufeff" + json.dumps(TREE, indent=2).replace("\n", "\r\n")
    for schema in (saved, types.MappingProxyType(TREE)):
        start = constraint(json_schema=schema)
        assert accepts(start, '{"not": true, "kids":[{"not":false}]}')
        for text in ('{"kids": []}', '{"not":  true}', '{\n"not": true}', ' {"not": true}'):
            assert not accepts(start, text)


@pytest.mark.parametrize("kind", ["number", "integer"])
def test_a_model_that_favours_newlines_and_zeros_still_closes(kind):
    schema = {"type": "object", "properties": {"n": {"type": kind}}, "required": ["n"]}
    for favourites in (b"\n 0.1}", b"\n 10.}"):
        state, text = constraint(json_schema=schema), b""
        while not state.is_finished and len(text) < 60:
            options = allowed(state)
            token = next((each for each in favourites if each in options), max(options))
            state.advance(token)
            text += bytes([token])
        assert list(json.loads(text)) == ["n"]


def test_no_number_outside_its_bounds_is_allowed():
    bounds = [-1.5, -1, -0.5, 0, 0.5, 1, 1.5]
    texts = [sign + each for sign in ("", "-") for each in ("0", "0.25", "0.5", "1", "1.25", "2")]
    keywords = itertools.product(("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"))
    for (least, most), (low, high) in itertools.product(
        keywords, itertools.combinations(bounds, 2)
    ):
        schema = {"type": "number", "allOf": [{least: low}, {most: high}]}
        start, validator = constraint(json_schema=schema), jsonschema.Draft202012Validator(schema)
        for text in texts:
            is_valid = validator.is_valid(json.loads(text))
            assert accepts(start, text) == is_valid or (text == "-0" and is_valid), (schema, text)


@pytest.mark.parametrize("name", ["a b", "café", "Box[int]", "100%", "a#b"])
def test_a_reference_may_spell_its_name_as_it_is(name):
    start = constraint(json_schema={"$defs": {name: {"const": 1}}, "$ref": f"#/$defs/{name}"})
    assert allowed(start) == {ord("1")}


def test_strings_may_hold_escaped_quotes_and_any_digits():
    assert accepts(constraint(json_schema={"type": "string"}), json.dumps('\\"' + "0" * 50))


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


def doubled(depth):
    schema = {}
    for _ in range(depth):
        schema = {"anyOf": [schema, schema]}
    return schema


def chained(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}", "type": "null"} for n in range(length)}
    return {"$defs": links | {str(length): {}}, "$ref": "#/$defs/0"}


REFUSED = [
    ({"properties": {"a": {"maxLenght": 3}}}, "#/properties/a.*maxLenght.*mean maxLength"),
    ({"$defs": {"unused": {"not": {}}}}, "not is not supported"),
    ({"items": {"uniqueItems": True}}, "uniqueItems is not supported"),
    ({"anyOf": [{"nullable": True}]}, "'nullable' is not a keyword"),
    ({"x-guidance": {"lenient": True}}, "not a keyword"),
    ({"type": "integer", "format": "int32"}, "format must be one of"),
    ({"type": "str"}, "type must be among"),
    ({"required": True}, "list of names"),
    ({"minLength": "3"}, "whole number"),
    ({"minimum": 1, "exclusiveMinimum": True}, "must be a number"),
    ({"const": 2**53 + 1}, "within"),
    ({"properties": {"a": "string"}}, "a schema is an object"),
    ({"additionalItems": False}, "needs items"),
    ({"minProperties": 2}, "minProperties"),
    ({"$ref": "other.json"}, "nothing is fetched"),
    ({"items": {"$id": "other.json"}}, "only at the top"),
    ({"$ref": "#/$defs/gone"}, "names no schema"),
    ({"$ref": "#/default", "default": {"not": {}}}, "names no schema"),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "use anyOf"),
    ({"type": "string", "pattern": "(?=a)"}, "in a pattern, look-around"),
    ({"items": {"pattern": "a\\"}}, "#/items.*lone backslash"),
    ({"patternProperties": {"(?x)a": {}}}, "flag x"),
    ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
    (False, "No finite"),
    ({"$ref": "#"}, "No finite"),
    ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "No finite"),
    ({"enum": [{1, 2}]}, "not JSON"),
    ('{"minimum": NaN}', "not JSON"),
    ('{\n"type": }', "line 2"),
    ('{"type": "null", "type": "string"}', "twice"),
    ("[]", "a schema is an object"),
    ("[" * 100_000, "limit"),
    (nested(100), "limit"),
    (doubled(25), "limit"),
    (chained(3000), "limit"),
    ({"required": list(map(str, range(15_000)))}, "limit"),
    ({"patternProperties": {f"^{n}$": {} for n in range(2000)}}, "limit"),
]


@pytest.mark.parametrize(("schema", "message"), REFUSED, ids=range(len(REFUSED)))
def test_refusals(schema, message):
    with pytest.raises(DunnockError, match=message):
        constraint(json_schema=schema)
