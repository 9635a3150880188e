"""From a mixture's `data` and `weight_schedule` to its phases."""

import math
import numbers
import os
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from shardmill.loader.order.state import Phase
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.quantities import parse_count

Weights = Mapping[Any, float]
WeightSchedule = Mapping[Any, Weights]
"""From a number of tokens, such as 80_000_000_000 or "80B", to the weights from then on."""

_COUNT: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=0, lt=2**62)])


def check_weights(weights: object) -> None:
    values = list(weights.values()) if isinstance(weights, Mapping) else []
    are_numbers = all(isinstance(each, numbers.Real) and 0 <= float(each) < math.inf for each in values)
    if not (are_numbers and any(values)):
        raise ConfigError(
            "a mixture's weights must be a dict of numbers from 0 up, and not all 0; "
            f"got {values or type(weights).__name__}"
        )


def phases_of(data: Weights, schedule: WeightSchedule, tokens_per_row: int) -> list[Phase]:
    """Their weights are in the order of `data`. A change takes effect with the first row after its tokens."""
    if not isinstance(schedule, Mapping):
        raise ConfigError('weight_schedule must be a dict, such as {"80B": {"web": 0.4, "code": 0.6}}')
    by_tokens = {_tokens(key): weights for key, weights in schedule.items()}
    if len(by_tokens) < len(schedule):
        raise ConfigError(f"weight_schedule names one number of tokens twice, among {list(schedule)}")
    by_row = {-(-tokens // tokens_per_row): by_tokens[tokens] for tokens in sorted(by_tokens)}
    phases: list[Phase] = []
    for start, weights in ({0: data} | by_row).items():
        listed = _in_order(weights, data)
        if not phases or listed != phases[-1].weights:
            phases.append(Phase(start, listed, staggered=True))
    return phases


def _tokens(key: object) -> int:
    try:
        return _COUNT.validate_python(parse_count(key))
    except ValueError:
        raise ConfigError(
            f"weight_schedule has the key {key!r}, which is no number of tokens; write it like 1e9 or '80B'"
        ) from None


def _in_order(weights: Weights, data: Weights) -> list[float | None]:
    check_weights(weights)
    by_name, names = {os.fspath(key): value for key, value in weights.items()}, list(map(os.fspath, data))
    if not by_name.keys() <= set(names):
        raise ConfigError(
            "weight_schedule has a source that is not in data; spell each as it is there, and give data a "
            "weight of 0 for one that joins later"
        )
    return [float(by_name.get(name, 0)) for name in names]
