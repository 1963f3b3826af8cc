"""Checks on option values. Each raises a UsageError that names the flag."""

from collections.abc import Collection, Mapping
from typing import Any, cast, get_args

from minigpt.errors import UsageError


def format_flag(name: str) -> str:
    return "--from" if name == "start_from" else f"--{name.replace('_', '-')}"


def parse_options[Options: Mapping[str, Any]](options: Options, kind: type[Options]) -> Options:
    """Return the options that are not None, after checking names and types against the TypedDict `kind`."""
    if unknown := sorted(options.keys() - kind.__annotations__.keys()):
        raise UsageError(f"there is no option {unknown[0]!r}")
    provided_options = {name: value for name, value in options.items() if value is not None}
    for name, value in provided_options.items():
        expected_type = get_args(kind.__annotations__[name])[0]
        if not isinstance(value, int | float if expected_type is float else expected_type):
            type_names = " or ".join(member.__name__ for member in get_args(expected_type) or [expected_type])
            raise UsageError(f"{format_flag(name)} takes a value of type {type_names}; not {value!r}")
    return cast(Options, provided_options)


def validate_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise UsageError(f"{format_flag(name)} takes {', '.join(choices)}; not {value!r}")


def validate_integer(name: str, value: object, minimum: int, maximum: int) -> None:
    if not (isinstance(value, int) and minimum <= value <= maximum):
        raise UsageError(f"{format_flag(name)} takes an integer from {minimum} to {maximum}; not {value!r}")


def validate_number(name: str, value: object, below: float) -> None:
    if not (isinstance(value, int | float) and 0 <= value < below):
        raise UsageError(f"{format_flag(name)} takes a number from 0 and below {below:g}; not {value!r}")
