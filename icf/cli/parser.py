"""Generating a click command from a dataclass of arguments, and parsing its values back into that dataclass."""

import csv
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, fields, is_dataclass
from pathlib import Path
from typing import Any

import click

from icf.cli.arguments import FileArguments

PATH = click.Path(path_type=Path, readable=False)  # checked later, with a one-line error


def build_command(name: str, arguments_class: type[FileArguments], run: Callable[[Any], None]) -> click.Command:
    declared = {field.name: field for field in _iter_fields(arguments_class)}
    offered = [field for field in declared.values() if field.name not in arguments_class.excluded]

    def invoke(**values: Any) -> None:
        # Options that were not given keep the dataclasses' defaults.
        given = {name: _parse_value(declared[name], value) for name, value in values.items() if value != ()}
        for option, alternatives in arguments_class.prerequisites.items():
            if option in given and given.keys().isdisjoint(alternatives):
                flags = " or ".join(_get_flags(declared[each])[0] for each in alternatives)
                raise ValueError(f"{_get_flags(declared[option])[0]} has no effect without {flags}.")
        run(_build_dataclass(arguments_class, given))

    # In the help, required options come first, and those that all commands share come last.
    shared = {field.name for field in _iter_fields(FileArguments)}
    offered.sort(key=lambda field: (field.default is not MISSING, field.name in shared))
    params = [_build_parameter(field) for field in offered]
    return click.Command(name, callback=invoke, params=params, help=arguments_class.__doc__)


def split_list(text: str) -> list[str]:
    """Split at commas. As in CSV, double quotes protect a name that contains one."""
    return next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True)) or [""]


def _iter_fields(cls: Any) -> Iterator[Field[Any]]:
    for field in fields(cls):
        yield from _iter_fields(field.type) if is_dataclass(field.type) else [field]


def _build_dataclass(cls: Any, given: Mapping[str, Any]) -> Any:
    nested = {field.name: _build_dataclass(field.type, given) for field in fields(cls) if is_dataclass(field.type)}
    return cls.from_arguments({**given, **nested})


def _get_flags(field: Field[Any]) -> list[str]:
    return (field.metadata["flag"] or f"--{field.name.replace('_', '-')}").split()


def _get_value_type(field: Field[Any]) -> click.ParamType:
    if choices := field.metadata["choices"]:
        return click.Choice(choices)
    return {Path: PATH, int: click.INT, float: click.FLOAT, bool: click.BOOL, str: click.STRING}[field.metadata["type"]]


def _build_parameter(field: Field[Any]) -> click.Parameter:
    metadata = field.metadata
    if not metadata:
        return click.Argument([field.name], type=PATH)
    shows_default = field.default not in (MISSING, None, (), False) and bool(
        metadata["choices"] or metadata["type"] is int
    )
    return click.Option(
        [*_get_flags(field), field.name],
        type=click.STRING if metadata["multiple"] else _get_value_type(field),
        is_flag=metadata["type"] is bool or None,
        multiple=True,  # otherwise click keeps only the last value of a repeated option
        required=field.default is MISSING,
        metavar=metadata["metavar"],
        help=metadata["help"] + f" Default: {field.default}." * shows_default,
    )


def _parse_value(field: Field[Any], occurrences: Any) -> Any:
    if not field.metadata:
        return occurrences
    flag = _get_flags(field)[0]
    if not field.metadata["multiple"]:
        if len(occurrences) > 1:
            raise ValueError(f"{flag} takes one value, but was given {len(occurrences)} times.")
        is_step_count = field.name == "over" and occurrences[0].removeprefix("-").isdecimal()
        return int(occurrences[0]) if is_step_count else occurrences[0]
    if field.name == "items":
        return occurrences
    if field.name == "like":
        return _parse_like(occurrences)
    try:
        values = [_get_value_type(field)(part) for text in occurrences for part in split_list(text)]
    except click.BadParameter as error:
        raise ValueError(f"{flag}: {error.message}") from None
    if field.name == "by" and len(values) == 1 and values[0].lower() in ("", "total"):
        return ()
    return values[0] if len(values) == 1 and not isinstance(field.default, tuple) else tuple(values)


def _parse_like(occurrences: Sequence[str]) -> list[str] | dict[str, list[str]]:
    references: dict[str, list[str]] = {}
    for text in occurrences:
        new_series, _, names = text.rpartition("=")
        references.setdefault(split_list(new_series)[0], []).extend(split_list(names))
    if "" in references and len(references) > 1:
        raise ValueError("Give either --like ID,ID for all new series, or --like NEW=ID,ID for each, but not both.")
    return references.get("", references)
