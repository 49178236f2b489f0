import json

from bench import schemas


def test_each_outcome_is_counted(tmp_path):
    schema = {"properties": {"a": {"uniqueItems": True}, "b": {"type": "integer"}}}
    labelled = [
        ({"a": [1]}, True),
        ({"b": 1, "a": [1]}, True),
        ({"b": "x"}, False),
        ({"a": [1, 1]}, False),
        ({}, False),
    ]
    tests = [{"data": data, "valid": valid} for data, valid in labelled]
    (tmp_path / "served.json").write_text(json.dumps({"schema": schema, "tests": tests}))
    (tmp_path / "refused.json").write_text(json.dumps({"schema": {"type": "text"}}))
    refusals, outcomes = schemas.run(sorted(tmp_path.iterdir()), verbose=False)
    valid = [(True, schemas.STOP), (True, schemas.REORDERED)]
    invalid = [(False, schemas.GRAMMAR), (False, schemas.CHECK), (False, schemas.STOP)]
    assert (refusals.total(), outcomes) == (1, dict.fromkeys(valid + invalid, 1))
