"""Give a constructor the signature of a dataclass, so that classes that share options declare each once."""

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Instance = TypeVar("Instance")
Options = TypeVar("Options")


def takes(
    options: Callable[Arguments, Options],
) -> Callable[[Callable[[Instance, Options], None]], Callable[Concatenate[Instance, Arguments], None]]:
    """Decorates `__init__(self, options, /)`. Callers, editors and `help` see the dataclass's fields instead.

    Any other keyword goes to `__init__` as it is.
    """
    signature = inspect.signature(options)
    fields = signature.parameters

    def decorate(init: Callable[..., None]) -> Any:
        @functools.wraps(init)
        def with_options(self: Any, /, *args: Any, **keywords: Any) -> None:
            others = {name: keywords.pop(name) for name in list(keywords) if name not in fields}
            call = f"{type(self).__name__}()"
            for name in others:
                if close := difflib.get_close_matches(name, fields, n=1, cutoff=0.75):
                    raise TypeError(f"{call} has no argument {name!r}; did you mean {close[0]!r}?")
            try:
                signature.bind(*args, **keywords)
            except TypeError as error:  # The dataclass's own would name a class that the caller never saw.
                raise TypeError(f"{call}: {error}") from None
            init(self, options(*args, **keywords), **others)

        instance, _, *rest = inspect.signature(init).parameters.values()
        with_options.__signature__ = inspect.Signature([instance, *fields.values(), *rest])  # type: ignore[attr-defined]
        return with_options

    return decorate
