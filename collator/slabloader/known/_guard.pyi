from typing import Any

ABSENT: Any

def member(kind: type, name: str) -> Any:
    """What the class or a base holds under that name, with no descriptor applied, or ABSENT."""

def all_hold(
    items: dict[Any, Any],
    members: dict[Any, Any],
    containers: dict[Any, Any],
    objects: dict[Any, Any],
    results: list[Any],
) -> bool: ...
