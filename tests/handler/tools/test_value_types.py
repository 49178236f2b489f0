from mainstay.handler.tools.readers.value_types import parameter_types


def test_a_definition_is_read_once_however_many_options_refer_to_it():
    reads = []

    class Definitions(dict):
        def get(self, name):
            reads.append(name)
            return self[name]

    options = [{"$ref": "#/$defs/Days"}] * 50 + [{"type": "null"}]
    schema = {"$defs": Definitions(Days={"type": "integer"}), "properties": {"days": {"anyOf": options}}}
    assert (parameter_types(schema, "days"), reads) == ({"integer", "null"}, ["Days"])
