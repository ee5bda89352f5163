"""A JSON schema, checked: llguidance passes over in silence any keyword that it does not know."""

import json
import math
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from dunnock.decoding.constraints.depth import search_depth
from dunnock.decoding.constraints.patterns import pattern_fault
from dunnock.errors import DunnockError, listed, shown, suggestion
from dunnock.files import unique_keys

MOST_CHARACTERS = 1_000_000
MOST_VALUES = 100_000
MOST_NESTING = 64
MOST_DEPTH = 200  # schemas within schemas, through $ref too
MOST_PROPERTIES = 2_000
MOST_PATTERNS = 200
LONGEST_PATTERN = 10_000
LARGEST_NUMBER = 2**53  # llguidance holds numbers as doubles
_NEAREST_TO_ZERO = 1e-20  # it writes a bound out in full

FORMATS = (
    "date",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "time",
    "uri",
    "uuid",
)
_TYPES = "array", "boolean", "integer", "null", "number", "object", "string"
_ANNOTATIONS = (
    *("$comment", "$schema", "default", "deprecated", "description", "examples"),
    *("readOnly", "title", "writeOnly"),
)
_NAMED_SCHEMAS = "$defs", "definitions", "patternProperties", "properties"
_LISTED_SCHEMAS = "allOf", "anyOf", "oneOf", "prefixItems"
_ONE_SCHEMA = "additionalItems", "additionalProperties", "items"
_COUNTS = "maxItems", "maxLength", "maxProperties", "minItems", "minLength", "minProperties"
_NUMBERS = "exclusiveMaximum", "exclusiveMinimum", "maximum", "minimum", "multipleOf"
_TEXTS = "$anchor", "$id", "$ref", "format", "pattern"
_KEYWORDS = (
    *(*_ANNOTATIONS, *_NAMED_SCHEMAS, *_LISTED_SCHEMAS, *_ONE_SCHEMA, *_COUNTS, *_NUMBERS, *_TEXTS),
    *("const", "enum", "required", "type"),
)
_UNSUPPORTED = (
    *("$dynamicAnchor", "$dynamicRef", "$recursiveAnchor", "$recursiveRef", "$vocabulary"),
    *("contains", "contentEncoding", "contentMediaType", "contentSchema", "dependencies"),
    *("dependentRequired", "dependentSchemas", "else", "if", "maxContains", "minContains", "not"),
    *("propertyNames", "then", "unevaluatedItems", "unevaluatedProperties", "uniqueItems"),
)
# A model that is offered any amount of white space may never write anything else.
_SPACING = {"item_separator": ", ?", "key_separator": ": ?", "whitespace_flexible": False}


def checked(schema: Mapping[str, Any] | str | bool) -> str:
    """As JSON text for llguidance, with its annotations dropped and its spacing set."""
    checker = _Checker()
    root = checker.schema(_plain(_loaded(schema) if isinstance(schema, str) else schema), "#")
    checker.resolve()
    if not checker.can_finish():
        raise DunnockError(
            "No finite JSON value satisfies the schema. Look for a false, or a $ref that requires "
            "itself."
        )
    text = json.dumps({"x-guidance": _SPACING, **({} if root is True else root)})
    if len(text) > MOST_CHARACTERS:
        raise _beyond(f"{MOST_CHARACTERS:,} characters")
    return text


def _beyond(limit: str) -> DunnockError:
    return DunnockError(f"The JSON schema is beyond the limit of {limit}. Simplify it.")


def _loaded(text: str) -> Any:
    if len(text) > MOST_CHARACTERS:
        raise _beyond(f"{MOST_CHARACTERS:,} characters")
    try:
        return json.loads(text.removeprefix("\ufeff"), object_pairs_hook=unique_keys)
    except RecursionError:
        raise _beyond(f"{MOST_NESTING} levels of nesting") from None
    except ValueError as error:
        raise DunnockError(f"The JSON schema is not valid JSON: {error}. Correct it.") from None


def _plain(schema: Any) -> Any:
    """A copy made of JSON's own types, within the limits."""
    values = 0

    def copied(value: Any, depth: int) -> Any:
        nonlocal values
        if (values := values + 1) > MOST_VALUES:
            raise _beyond(f"{MOST_VALUES:,} values")
        if depth > MOST_NESTING:
            raise _beyond(f"{MOST_NESTING} levels of nesting")
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {key: copied(each, depth + 1) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [copied(each, depth + 1) for each in value]
        if isinstance(value, str | int | None) or (
            isinstance(value, float) and math.isfinite(value)
        ):
            return value
        raise DunnockError(f"The JSON schema holds {shown(value)}, which is not JSON. Replace it.")

    return copied(schema, 0)


def _is_exact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float) or abs(value) <= LARGEST_NUMBER


def _error(path: str, problem: str) -> DunnockError:
    return DunnockError(f"In the JSON schema, at {path}: {problem}")


def _wanted(key: str, value: Any) -> str | None:
    """What the keyword takes, if this is not that."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if key in _NAMED_SCHEMAS and not isinstance(value, dict):
        return "an object of schemas"
    if key in (*_LISTED_SCHEMAS, "enum") and not (isinstance(value, list) and value):
        return "a list that is not empty"
    if key in _COUNTS and not (is_number and value >= 0 and value == int(value)):
        return "a whole number, 0 or more"
    if key in _NUMBERS and not is_number:
        return "a number"
    if key in (*_COUNTS, *_NUMBERS, "const", "enum") and not _is_exact(value):
        return f"within ±{LARGEST_NUMBER:,}"
    if key in _TEXTS and not isinstance(value, str):
        return "text"
    if key == "required" and not (
        isinstance(value, list) and all(isinstance(each, str) for each in value)
    ):
        return "a list of names"
    if key == "type" and not all(
        each in _TYPES for each in (value if isinstance(value, list) else [value])
    ):
        return f"among {listed(_TYPES)}"
    if key == "format" and value not in FORMATS:
        return f"one of {listed(FORMATS, len(FORMATS))}"
    return None


def _patterns(schema: dict[str, Any]) -> list[str]:
    return [*schema.get("patternProperties", ()), *filter(None, [schema.get("pattern")])]


def _past_whole_number(key: str, bound: float) -> float:
    """llguidance allows 0 in (0, 0.5), and -1 in (-1.5, -1), unless the bound has a fraction."""
    inwards = 1 if key == "exclusiveMinimum" else -1
    if bound != int(bound) or not 0 <= bound * inwards < LARGEST_NUMBER // 2:
        return bound
    return math.nextafter(bound, inwards * math.inf) if bound else inwards * _NEAREST_TO_ZERO


class _Checker:
    def __init__(self) -> None:
        self._schemas: dict[str, Any] = {}  # by pointer and by anchor
        self._references: dict[str, str] = {}  # where each is first used
        self._links: dict[str, list[str]] = {}  # the schemas that each holds or refers to
        self._properties = self._patterns = 0

    def schema(self, given: Any, path: str) -> Any:
        if isinstance(given, bool):
            self._schemas[path] = given
            return given
        if not isinstance(given, dict):
            raise _error(path, f"a schema is an object, true or false, not {shown(given)}.")
        for key, value in given.items():
            self._check(key, value, path)
        self._check_together(given, path)
        self._count(given)
        for pattern in _patterns(given):
            if fault := pattern_fault(pattern):
                raise _error(path, f"the pattern {shown(pattern)} {fault}")
        # llguidance would look for whatever $schema and $id name.
        kept = {
            key: self._value(key, value, path)
            for key, value in given.items()
            if key not in (*_ANNOTATIONS, "$id")
        }
        self._schemas[path] = kept
        if "$anchor" in kept:
            anchor = f"#{kept['$anchor']}"
            self._schemas[anchor], self._links[anchor] = kept, [path]
        if "$ref" in kept:
            self._references.setdefault(kept["$ref"], path)
        return kept

    def _check(self, key: str, value: Any, path: str) -> None:
        if key in _UNSUPPORTED:
            raise _error(path, f"{key} is not supported. Remove it, and check for it afterwards.")
        if key not in _KEYWORDS:
            advice = suggestion(key[:100], _KEYWORDS) or " Remove it."
            raise _error(path, f"{shown(key)} is not a keyword.{advice}")
        if wanted := _wanted(key, value):
            raise _error(path, f"{key} must be {wanted}, not {shown(value)}.")
        if key == "$ref" and not value.startswith("#"):
            raise _error(
                path,
                f"the $ref {shown(value)} is outside this schema, and nothing is fetched. Copy "
                "its target into $defs.",
            )
        if key == "$id" and path != "#" and not value.startswith("#"):
            raise _error(path, "$id is supported only at the top. Remove it.")

    def _check_together(self, given: dict[str, Any], path: str) -> None:
        is_tuple = isinstance(given.get("items"), list)
        if "additionalItems" in given and not is_tuple:
            raise _error(path, "additionalItems needs items to be a list. Use items instead.")
        if is_tuple and "prefixItems" in given:
            raise _error(path, "beside prefixItems, items must be one schema, not a list.")
        # A grammar cannot keep a model from repeating a name of its own choosing.
        if given.get("minProperties", 0) > len(set(given.get("required", ()))) + 1:
            raise _error(
                path, "minProperties may be at most one more than are required. Require the names."
            )

    def _count(self, given: dict[str, Any]) -> None:
        patterns = _patterns(given)
        self._patterns += len(patterns)
        self._properties += len({*given.get("properties", ()), *given.get("required", ())})
        if self._properties > MOST_PROPERTIES:
            raise _beyond(f"{MOST_PROPERTIES:,} properties")
        if self._patterns > MOST_PATTERNS or any(len(each) > LONGEST_PATTERN for each in patterns):
            raise _beyond(f"{MOST_PATTERNS} patterns, each of {LONGEST_PATTERN:,} characters")

    def _value(self, key: str, value: Any, path: str) -> Any:
        links = self._links.setdefault(path, [])

        def inner(schema: Any, *names: str) -> Any:
            steps = (name.replace("~", "~0").replace("/", "~1") for name in names)
            pointer = "/".join([path, key, *steps])
            if key not in ("$defs", "definitions"):
                links.append(pointer)
            return self.schema(schema, pointer)

        if key == "$ref":
            links.append(target := unquote(value))
            # llguidance takes only a strict URI, and people write names with spaces and accents.
            return "#" + quote(target[1:], safe="/$", errors="replace")
        if key in _NAMED_SCHEMAS:
            return {name: inner(each, name) for name, each in value.items()}
        if key in _LISTED_SCHEMAS or (key == "items" and isinstance(value, list)):
            return [inner(each, str(index)) for index, each in enumerate(value)]
        if key in _ONE_SCHEMA:
            return inner(value)
        if key in ("exclusiveMinimum", "exclusiveMaximum"):
            return _past_whole_number(key, value)
        return int(value) if key in _COUNTS else value

    def resolve(self) -> None:
        for reference, path in self._references.items():
            if (target := unquote(reference)) not in self._schemas:
                advice = suggestion(target[:100], list(self._schemas)[:1000]) or " Define it."
                raise _error(path, f"the $ref {shown(target)} names no schema.{advice}")
        if search_depth(self._links, "#") > MOST_DEPTH:
            raise _beyond(f"{MOST_DEPTH} levels of schemas and $refs")

    def can_finish(self) -> bool:
        """False where every value would have to hold another like it, which llguidance allows."""
        finishing: set[str] = set()
        blocked: dict[str, list[str]] = {}  # the references that wait on each

        def finishes(schema: Any, asking: str) -> bool:
            if isinstance(schema, bool):
                return schema
            if "$ref" in schema and schema["$ref"] not in finishing:
                blocked.setdefault(schema["$ref"], []).append(asking)
                return False
            needed = list(schema.get("allOf", ()))
            if schema.get("type") == "object":
                properties = schema.get("properties", {})
                needed += [properties.get(name, True) for name in schema.get("required", ())]
            if schema.get("type") == "array" and (least := schema.get("minItems", 0)):
                items = schema.get("items", True)
                items = (
                    items if isinstance(items, list) else [*schema.get("prefixItems", ()), items]
                )
                needed += items[:least]
            return all(finishes(each, asking) for each in needed) and all(
                any(finishes(each, asking) for each in schema.get(key, [True]))
                for key in ("anyOf", "oneOf")
            )

        waiting = dict.fromkeys(["#", *self._references])
        while waiting:
            reference, _ = waiting.popitem()
            if reference not in finishing and finishes(
                self._schemas[unquote(reference)], reference
            ):
                finishing.add(reference)
                waiting |= dict.fromkeys(blocked.pop(reference, ()))
        return "#" in finishing
