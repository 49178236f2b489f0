"""Varied schemas whose instances are short, so that even a random model comes to the end of one."""

WORD = {"type": "string", "maxLength": 6}
SMALL = {"type": "integer", "minimum": -5, "maximum": 120}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TIDE = record(port=WORD, days=SMALL)
SCHEMAS = [
    TIDE,
    record(colour={"enum": ["rouge", "vert é", "🦊", 3, None]}, on={"type": "boolean"}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, day={"type": "string", "format": "date"}),
    record(items={"type": "array", "items": SMALL, "minItems": 1, "maxItems": 3}),
    record(pair={"type": "array", "prefixItems": [WORD, {"const": 1.5}], "items": False, "minItems": 2}),
    record(a=WORD, b=SMALL) | {"required": ["b"]},
    record(either={"anyOf": [WORD, SMALL, {"type": "null"}]}),
    record(home={"$ref": "#/$defs/place"}) | {"$defs": {"place": record(street=WORD)}},
    record(pet={"oneOf": [record(kind={"const": "cat"}, lives=SMALL), record(kind={"const": "dog"})]}),
    record(**{'quote"d\n': {"allOf": [SMALL, {"multipleOf": 7}]}}),
]
