"""Puts our code in the place of single functions of other libraries, for as long as a batch loads.

The functions are replaced when the first thread begins a batch, and put back when the last one has ended.
A replacement passes on every call from any other thread. Before that, each image whose pixels are still
deferred gets them. So outside a loader there is nothing of ours to see, and nothing to undo.
"""

import functools
import operator
import os
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from slabloader.errors import Refusal, is_from_a_handler
from slabloader.known.backend import ABSENT, member
from slabloader.known.guard import Guard
from slabloader.known.plan import Declined, Step
from slabloader.known.registry import Library
from slabloader.known.same import is_same
from slabloader.pixels import Unproven
from slabloader.pixels.deferred import Picture
from slabloader.system.native import NATIVE

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_LONGEST_PAUSE = 255  # batches
_MOST_STEPS = 64
_MOST_HELD_BYTES, _MOST_DEFERRED = 32 << 20, 256
_BRIEF_S, _FEW_HITS = 0.0005, 4  # So few calls in so brief a batch do not pay for putting ours in.


class Call(NamedTuple):
    library: Library
    module: str
    path: str  # within the module, such as "Image.crop"
    replace: Callable[[Any], Any]  # takes the library's own, and gives ours
    depends_on: Callable[[Guard], None] | None  # It raises Declined.


# If one of Pillow's cannot be replaced then none is, since all pass on deferred pixels.
CALLS: list[Call] = []


class Scope:
    """One thread's, for one batch."""

    def __init__(self, calls: "Calls", deferred: list["weakref.ref[Any]"]) -> None:
        self.calls, self.deferred, self.is_on, self.hits = calls, deferred, True, 0
        self.has_decoded = self.is_orphan = False

    def make_room(self) -> None:
        """A small crop keeps all of its source, so a program that keeps many must not run out of memory."""
        images = [image for reference in self.deferred if (image := reference()) is not None]
        images = [image for image in images if type(image._im) is Picture]
        held = {id(source := image._im.held): source.nbytes for image in images}
        if len(images) > _MOST_DEFERRED or sum(held.values()) > _MOST_HELD_BYTES:
            while images:
                settle(images.pop())
        self.deferred[:] = map(weakref.ref, images)

    def note(self, name: str, reason: str | None) -> None:
        """What has been fast once counts as fast."""
        known = self.calls.reasons
        if known.get(name, "") not in (None, reason) and (name in known or len(known) < _MOST_STEPS):
            known[name] = reason

    def in_stock(self, function: Callable[..., _Result], *arguments: Any, **keywords: Any) -> _Result:
        was_on, self.is_on = self.is_on, False
        try:
            return function(*arguments, **keywords)
        finally:
            self.is_on = was_on


_scopes: dict[int, Scope] = {}  # by thread


def current_scope() -> Scope | None:
    scope = _scopes.get(threading.get_ident())
    return scope if scope is not None and scope.is_on else None


def call(
    library: Library, module: str, path: str, shown: str | None = None, depends_on: Any = None
) -> Callable[[_Function], _Function]:
    """Registers a function that takes the Scope and the library's arguments. It runs on stock code.

    Where it raises, or returns NotImplemented, it has changed nothing, and the library's function runs. The
    report lists it as `shown`, with the text of a Declined or an Unproven.
    """

    def add(fast: _Function) -> _Function:
        replace = functools.partial(replacement, fast, path, shown)
        CALLS.append(Call(library, module, path, replace, depends_on))
        return fast

    return add


def replacement(fast: Callable[..., Any], path: str, shown: str | None, stock: Any) -> Any:
    @functools.wraps(stock)
    def replaced(*arguments: Any, **keywords: Any) -> Any:
        scope = _scopes.get(threading.get_ident())
        if scope is None or not scope.is_on:
            return stock(*arguments, **keywords)
        scope.is_on = False
        try:
            result = fast(scope, *arguments, **keywords)
        except (Declined, Unproven) as reason:
            result = NotImplemented
            if shown is not None:
                scope.note(shown, str(reason))
        except Exception as error:
            if is_from_a_handler(error):
                raise
            result = NotImplemented
        finally:
            scope.is_on = True
        if result is NotImplemented:
            return stock(*arguments, **keywords)
        scope.hits += 1
        if shown is not None:
            scope.note(shown, None)
        if scope.calls.verifies and result is not None:
            theirs = scope.in_stock(stock, *twin_of(arguments), **twin_of(keywords))
            require_same(twin_of(result), theirs, path, scope)
        return result

    return replaced


def twin_of(value: Any) -> Any:
    """With a copy in the place of each deferred image, so that checking it changes nothing that follows."""
    if type(value) in (tuple, list):
        return type(value)(map(twin_of, value))
    if type(value) is dict:
        return {key: twin_of(item) for key, item in value.items()}
    if type(value).__module__.startswith("PIL.") and type(getattr(value, "_im", None)) is Picture:
        vars(twin := object.__new__(type(value))).update(vars(value))
        return twin
    return value


def require_same(ours: Any, theirs: Any, what: str, scope: Scope) -> None:
    if not scope.in_stock(is_same, ours, theirs):
        raise Refusal(
            f"Our {what} differs from the library's own. Load with fast_samples=False, or --fast-samples "
            "off, and please report this."
        )


def _trampoline(*arguments: Any, _slabloader: Any, **keywords: Any) -> Any:
    return _slabloader(*arguments, **keywords)


class _InFunction:
    """Ours runs inside the library's function, which so stays what `pickle` and the program know it as.

    Its `__wrapped__` is a copy with its own code, where `inspect` and TorchScript then find the source.
    """

    def __init__(self, function: types.FunctionType, replace: Callable[[Any], Any], guard: Guard) -> None:
        self._function, self._code, self._defaults = function, function.__code__, function.__kwdefaults__
        if function.__closure__ or "__wrapped__" in vars(function):
            raise Declined(f"{function.__qualname__} has been replaced")
        guard.result(functools.partial(_parts_of, function))
        stock = types.FunctionType(self._code, function.__globals__, None, function.__defaults__)
        stock.__kwdefaults__ = self._defaults
        del functools.update_wrapper(stock, function).__wrapped__
        self._stock, self._ours = stock, (self._defaults or {}) | {"_slabloader": replace(stock)}

    def put_in(self) -> None:
        function: Any = self._function
        function.__wrapped__, function.__kwdefaults__, function.__code__ = (
            self._stock,
            self._ours,
            _trampoline.__code__,
        )

    def take_out(self) -> None:
        if self._function.__code__ is _trampoline.__code__:
            self._function.__code__ = self._code
        self._function.__kwdefaults__ = self._defaults
        vars(self._function).pop("__wrapped__", None)


_parts_of = operator.attrgetter("__code__", "__defaults__")


class _InClass:
    """For a property, and for a method that the class only inherits."""

    def __init__(self, owner: type, name: str, ours: Any) -> None:
        self._owner, self._name, self._ours, self._stored = owner, name, ours, vars(owner).get(name, ABSENT)

    def put_in(self) -> None:
        setattr(self._owner, self._name, self._ours)

    def take_out(self) -> None:
        """One that the program has replaced meanwhile stays the program's."""
        if vars(self._owner).get(self._name) is not self._ours:
            return
        if self._stored is ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._stored)


class _Sites:
    """The calls that can be replaced, as long as the guard holds. `refusal` says why none can."""

    def __init__(self) -> None:
        self.guard, self.all, self.refusal = Guard(), list[_InFunction | _InClass](), None
        for each in CALLS:
            try:
                if self.guard.item(sys.modules, each.module) is not ABSENT:
                    self.all.append(self._site(each))
            except Exception as error:
                if is_from_a_handler(error):
                    raise
                if each.library.name == "PIL":
                    self.all, self.refusal = [], str(error)
                    return

    def _site(self, call: Call) -> _InFunction | _InClass:
        call.library.require_known_version()
        if call.depends_on is not None:
            call.depends_on(self.guard)
        owner: Any = sys.modules[call.module]
        *outer, name = call.path.split(".")
        if outer:
            self.guard.method(owner := self.guard.name_in(owner, *outer), name)
            stock = member(owner, name)
        else:
            self.guard.function(stock := self.guard.name_in(owner, name))
        if isinstance(stock, types.FunctionType) and id(vars(owner).get(name)) == id(stock):
            return _InFunction(stock, call.replace, self.guard)
        return _InClass(owner, name, call.replace(stock))


_sites: _Sites | None = None
_lock = threading.RLock()


def _after_fork() -> None:
    """The other threads are gone, but their images may not be. So the next batch ends their scopes."""
    global _lock
    _lock = threading.RLock()
    for thread, scope in _scopes.items():
        if thread != threading.get_ident():
            scope.is_on, scope.is_orphan = False, True


if NATIVE:
    os.register_at_fork(after_in_child=_after_fork)


class Calls:
    """A loader's. After a batch that made no call of ours, ever more batches go without."""

    def __init__(self, fast: bool | str, cache: Any = None) -> None:
        self.verifies, self.cache = fast == "verify", cache
        self.reasons: dict[str, str | None] = {}
        self.last_file: Any = None  # Its number of uses predicts that of the next.
        self._pause, self._next_pause = 0 if fast and NATIVE else sys.maxsize, 0

    @property
    def steps(self) -> list[Step]:
        return list(self.reasons.copy().items())

    def run(self, load: Callable[..., _Result], *arguments: Any) -> _Result:
        if self._pause or "PIL.Image" not in sys.modules:
            self._pause -= self._pause > 0
            return load(*arguments)
        thread = threading.get_ident()
        # An earlier one is that of a loader around this one, or has been left by an interrupt.
        outer = _scopes.get(thread)
        scope, is_nested = Scope(self, outer.deferred if outer else []), bool(outer and outer.is_on)
        began = time.perf_counter()
        try:
            _begin(thread, scope)
            return load(*arguments)
        finally:
            scope.is_on = False
            is_slight = scope.hits < _FEW_HITS and time.perf_counter() - began < _BRIEF_S
            if scope.has_decoded or (scope.hits and not is_slight):
                self._pause = self._next_pause = 0
            else:
                self._pause, self._next_pause = (
                    self._next_pause,
                    min(2 * self._next_pause + 1, _LONGEST_PAUSE),
                )
            if is_nested and outer is not None:
                _scopes[thread] = outer
            else:
                _end(thread, scope)


def settle(image: Any) -> None:
    """Gives an image its own pixels, unless it has them. Another thread may have been quicker."""
    if type(picture := vars(image).get("_im")) is Picture:
        core = picture.core()
        if image._im is picture:
            image._im = core


def _begin(thread: int, scope: Scope) -> None:
    global _sites
    with _lock:
        for orphan in [each for each in _scopes.items() if each[1].is_orphan]:
            _end(*orphan)
        if _sites is None or not (_scopes or _sites.guard.holds()):
            _sites = _Sites()
        if _sites.refusal is not None:
            scope.note("Pillow's functions", _sites.refusal)
            return
        is_first, _scopes[thread] = not _scopes, scope
        if is_first:
            for site in _sites.all:
                site.put_in()


def _end(thread: int, scope: Scope) -> None:
    for reference in scope.deferred:
        if (image := reference()) is not None:
            settle(image)
    with _lock:
        if _sites is not None and _scopes.keys() == {thread}:
            for site in _sites.all:
                site.take_out()
        _scopes.pop(thread, None)
