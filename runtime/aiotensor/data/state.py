"""The format of a loader's saved state, and the checks before one is loaded."""

from collections.abc import Mapping
from typing import Any

from aiotensor.arguments import as_integer

VERSION = 1
_OPTIONAL = ("weights", "mix")  # written only by a loader that has them


def marks_of(state: Mapping[str, Any]) -> dict[str, Any]:
    """What a state says of its sampler, its dataset and its mix."""
    marks = {name: state[key] for name in ("sampler", "dataset", "mix") if (key := f"{name}_state") in state}
    match state.get("generator"):  # as commit b29694f stored it
        case {"torch": text}:
            marks["sampler"] = {"generators": {"sampler0.generator": f"torch:{text}"}}
        case {"numpy": text}:
            marks["sampler"] = {"generators": {"sampler0.generator": text}}
    return marks


def check_state(state: Any, configuration: dict[str, Any], has_fixed_steps: bool) -> None:
    """Raise unless a loader with this configuration can go on from `state`."""
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict: needs what state_dict() gave, got {type(state).__name__}")
    if state.get("version") != VERSION:
        raise ValueError(
            f"load_state_dict: the state has version {state.get('version')!r}; this release reads "
            f"version {VERSION}"
        )
    if missing := [key for key in ("epoch", "batch", *configuration) if key not in (*state, *_OPTIONAL)]:
        raise ValueError(f"load_state_dict: the state lacks {missing}")
    # Ranks take the positions of an epoch in turn, so only the size of their joint batch matters.
    factors = ("batch_size", "world_size")
    stored_size, stored_ranks = (as_integer("load_state_dict", key, state[key], 1) for key in factors)
    same_steps = stored_size * stored_ranks == configuration["batch_size"] * configuration["world_size"]
    same_steps |= not has_fixed_steps
    differences = [
        f"{key} is {state.get(key)!r} there and {configuration.get(key)!r} here"
        for key in dict.fromkeys([*configuration, *_OPTIONAL])
        if state.get(key) != configuration.get(key) and not (key in factors and same_steps)
    ]
    if differences:
        hint = "" if same_steps else ". batch_size and world_size may change only if their product does not"
        raise ValueError(f"load_state_dict: the state is of another loader: {'; '.join(differences)}{hint}")
