"""Functions, as they are described to a model whose template has no place for them."""

from antiphon.generation.parsers.markup import CALLS
from antiphon.generation.plain_tools import describe_functions
from antiphon.protocol.parts import Message


def test_a_schema_begins_with_its_type_in_whatever_order_it_came():
    tool = {"function": {"name": "f", "parameters": {"properties": {}, "type": "object"}}}
    system, _ = describe_functions([Message("user", ("Hi",))], [tool], CALLS["hermes"], takes_system=True)
    assert '"parameters": {"type": "object", "properties": {}}' in system.parts[0]
