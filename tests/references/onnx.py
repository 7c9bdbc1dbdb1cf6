"""Writes an ONNX graph that has no weights. The numbers are those of the fields in onnx.proto."""

FLOAT, INT32, INT64 = 1, 6, 7


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, value):
    if isinstance(value, list):
        return b"".join(_field(number, each) for each in value)
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _attribute(name, value):
    field, kind = (8, 7) if isinstance(value, list) else (3, 2)
    return _field(1, name) + _field(field, value) + _field(20, kind)


def _typed(values):
    return [_field(1, name) + _field(2, _field(1, _field(1, kind))) for name, kind in values.items()]


def node(operator, inputs, output, **attributes):
    listed = [_attribute(*each) for each in attributes.items()]
    return _field(1, inputs) + _field(2, output) + _field(4, operator) + _field(5, listed)


def model(inputs, nodes, outputs):
    """In operator set 9, where sizes are still attributes. Inputs and outputs map names to types."""
    graph = _field(1, nodes) + _field(2, "tiny") + _field(11, _typed(inputs)) + _field(12, _typed(outputs))
    return _field(1, 4) + _field(7, graph) + _field(8, _field(2, 9))
