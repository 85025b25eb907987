"""The methods that install() has put into other people's classes, so that uninstall() can take them out.

Each of ours remembers what it stands in for, and this module holds both only weakly. So a class that was
defined inside a function still dies with its last user.
"""

import weakref
from collections.abc import Callable
from typing import Any

_ABSENT = object()
_planted: "weakref.WeakKeyDictionary[type, dict[str, weakref.ref[Any]]]" = weakref.WeakKeyDictionary()


class ClassMethod(classmethod):  # type: ignore[type-arg]
    """The built-in class allows no weak reference."""


def replace(owner: type, name: str, wrap: Callable[[Any], Any]) -> None:
    """Does nothing while an earlier one is in place, even under another's wrapper."""
    theirs, planted = vars(owner).get(name, _ABSENT), _planted.setdefault(owner, {})
    if name not in planted or (earlier := planted[name]()) is None or earlier.stands_for is theirs:
        ours = wrap(getattr(owner, name))
        ours.stands_for, planted[name] = theirs, weakref.ref(ours)
        setattr(owner, name, ours)


def undo() -> None:
    """One that another has wrapped since must stay, and has to pass its calls on from now on."""
    for owner, planted in list(_planted.items()):
        for name, reference in planted.items():
            ours: Any = reference()
            if ours is None or id(vars(owner).get(name)) != id(ours):
                continue
            if ours.stands_for is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, ours.stands_for)
