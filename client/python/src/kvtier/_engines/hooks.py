"""Neither engine tells a cache that its weights have changed, so the adapters listen in.

What they listen to is not the engines' public interface. tools/test-engines checks it on each
supported release.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Owner = TypeVar("Owner")


def calling(kind: type[Owner]) -> Owner | None:
    """The nearest object of that class with a method on this thread's stack."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Has a method of a class or an object call `around(method, *arguments)` from now on."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return around(method, *arguments, **options)

    setattr(owner, name, wrapper)


@contextlib.contextmanager
def wrapped(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """As `wrap`, for a while."""
    method = getattr(owner, name)
    wrap(owner, name, around)
    try:
        yield
    finally:
        setattr(owner, name, method)
