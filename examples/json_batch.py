"""Turns free text into records, all in one batch. A schema keeps each answer valid JSON.

Run it with `python json_batch.py`. A model this small may get a value wrong, never the form.
"""

import json

import dunnock

NOTES = [
    "Saw 3 robins in the garden this morning.",
    "Down at the river there were 2 herons, standing still.",
    "Counted 12 crows over the field at dusk.",
]
SCHEMA = {
    "type": "object",
    "properties": {
        "bird": {"type": "string", "maxLength": 20},
        "count": {"type": "integer", "minimum": 1, "maximum": 999},
        "place": {"enum": ["garden", "river", "field", "wood"]},
    },
    "required": ["bird", "count", "place"],
    "additionalProperties": False,
}
# The model never sees the schema, so the template shows it what is wanted.
TEMPLATE = """Note: Heard 4 owls in the wood last night.
JSON: {"bird": "owl", "count": 4, "place": "wood"}

Note: There were 7 ducks on the river at noon.
JSON: {"bird": "duck", "count": 7, "place": "river"}

Note: {prompt}
JSON: """

model = dunnock.load("HuggingFaceTB/SmolLM2-135M-Instruct")
for answer in model.batch(NOTES, template=TEMPLATE, json_schema=SCHEMA, temperature=0):
    print(json.loads(answer.text))
