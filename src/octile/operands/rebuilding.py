"""Making an operand without its constructor, which would check its fields again and may reorder them."""

from collections.abc import Mapping
from typing import Any


def rebuilt(kind: type, fields: Mapping[str, Any]) -> Any:
    """An operand whose fields are known to be sound."""
    operand: Any = object.__new__(kind)
    operand.__dict__.update(fields)
    return operand
