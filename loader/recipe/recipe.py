"""A *recipe* says which datasets to train on, and how much. It is a loader's arguments, or a YAML file."""

import contextlib
import dataclasses
import math
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field, TypeAdapter

from shardmill.loader.reader import Location
from shardmill.loader.recipe.recipe_file import is_recipe_file, read_recipe_file
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.io.urls import without_secrets
from shardmill.schemas.quantities import parse_count

Weights = Mapping[Any, float]
Repeats = Mapping[Any, float] | float
WeightSchedule = Mapping[Any, Weights]
"""From a number of tokens, such as 80_000_000_000 or "80B", to the weights from then on."""
Data = Location | Sequence[Location] | Weights

_COUNT: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=0, lt=2**62)])


@dataclass(kw_only=True, repr=False)
class RecipeOptions:
    repeats: Repeats | None = None
    weight_schedule: WeightSchedule | None = None
    max_tokens: int | float | str | None = None
    max_repeats: float | None = None

    def for_recipe(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(RecipeOptions)}


@dataclass(frozen=True, repr=False)
class Recipe:
    """Checked, as far as that takes no dataset. Its keys are still as they were written."""

    keys: list[Location]
    weights: dict[int, Weights]
    """By the tokens after which they apply. Empty in a finite recipe."""
    repeats: Mapping[Any, float]
    max_tokens: int | None
    max_repeats: float | None
    file: str | None

    @classmethod
    def of(cls, data: Data, **given: Any) -> Self:
        """`given` are `RecipeOptions`. A limit among them replaces the file's."""
        given = {name: value for name, value in given.items() if value is not None}
        file, values = None, {"data": data}
        if isinstance(data, str | os.PathLike) and is_recipe_file(data):
            file = os.fspath(data)
            values = read_recipe_file(
                file, ["data", *(each.name for each in dataclasses.fields(RecipeOptions))]
            )
        with naming_file(file):
            for name in values.keys() & given.keys() & {"repeats", "weight_schedule"}:
                raise ConfigError(f"{name} is both here and an argument; leave one out")
            return cls._checked(file, values.pop("data"), RecipeOptions(**values | given))  # type: ignore[arg-type]

    @classmethod
    def _checked(cls, file: str | None, data: Any, options: RecipeOptions) -> Self:
        keys = [data] if isinstance(data, str | os.PathLike) else data
        if not (isinstance(keys, Sequence | Mapping) and keys and all(map(_is_path, keys))):
            raise ConfigError("data must be a path or a URL, a list of them, or a dict of them with weights")
        if recipe_files := list(filter(is_recipe_file, keys)):
            raise ConfigError(f"{shown(recipe_files[0])} is a recipe, and cannot be part of another")
        weights, repeats = {}, options.repeats
        if isinstance(data, Mapping):
            weights = {0: _checked_weights("data", data)} | _schedule(options.weight_schedule or {})
            if repeats:
                raise ConfigError(
                    "repeats is for a path or a list of paths, and data has weights; choose one"
                )
        elif options.weight_schedule:
            raise ConfigError("weight_schedule is for a mixture with weights; give data as {path: weight, …}")
        repeats = {"**": repeats} if isinstance(repeats, numbers.Real) else repeats
        max_tokens, max_repeats = options.max_tokens, options.max_repeats
        if max_repeats is not None and not (_is_amount(max_repeats) and max_repeats):
            raise ConfigError(f"max_repeats must be a number above 0, not {max_repeats!r}")
        limit = None if max_tokens is None else _tokens("max_tokens is", max_tokens)
        return cls(list(keys), weights, _checked_amounts("repeats", repeats or {}), limit, max_repeats, file)


@contextlib.contextmanager
def naming_file(file: str | None) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}" if file else str(error)) from None


def shown(key: Location) -> str:
    return without_secrets(os.fspath(key))


def _is_path(key: object) -> bool:
    return isinstance(key, str | os.PathLike) and bool(key)


def _is_amount(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


def _checked_amounts(name: str, amounts: object, what: str = "repeats") -> Weights:
    if not isinstance(amounts, Mapping):
        raise ConfigError(f"{name} must be a dict of paths with their {what}, not a {type(amounts).__name__}")
    for key, amount in amounts.items():
        if not _is_path(key):
            raise ConfigError(f"{name} has the key {key!r}, which is no path; put it in quotes")
        if not _is_amount(amount):
            raise ConfigError(f"{name} gives {shown(key)} {amount!r}, but {what} must be numbers from 0 up")
    return amounts


def _checked_weights(name: str, weights: object) -> Weights:
    checked = _checked_amounts(name, weights, "weights")
    if not any(checked.values()):
        raise ConfigError(f"in {name}, the weights must be numbers from 0 up, and not all 0")
    return checked


def _schedule(schedule: object) -> dict[int, Weights]:
    if not isinstance(schedule, Mapping):
        raise ConfigError('weight_schedule must be a dict, such as {"80B": {"web": 0.4, "code": 0.6}}')
    by_tokens = {
        _tokens("weight_schedule has the key", key): _checked_weights(f"weight_schedule at {key}", weights)
        for key, weights in schedule.items()
    }
    if len(by_tokens) < len(schedule):
        raise ConfigError(f"weight_schedule names one number of tokens twice, among {list(schedule)}")
    return dict(sorted(by_tokens.items()))


def _tokens(subject: str, value: object) -> int:
    try:
        return _COUNT.validate_python(parse_count(value))
    except ValueError:
        raise ConfigError(
            f"{subject} {value!r}, which is no number of tokens; write it like 1e9 or '80B'"
        ) from None
