"""The options of the public API. The command line is generated from the same fields, so imports stay light."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, Self, get_args

Align = Literal["calendar", "age"]
Aggregate = Literal["sum", "mean"]
DecimalMark = Literal[".", ","]
FinetuneMethod = Literal["head", "lora", "full"]
Missing = Literal["zero", "unknown"]
Precision = Literal["float32", "bfloat16", "int8"]
Statistic = Literal["sum", "max"]
Totals = Literal["drop", "keep"]
type Columns = str | Sequence[str]
type Like = str | Sequence[Any] | Mapping[Any, Any]
type Season = float | tuple[float, float] | None

ID, TIME, TARGET = "item_id", "timestamp", "target"
DEFAULT_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
DEFAULT_PATHS, MAX_PATHS = 500, 100_000
MAX_HORIZON = 4096
MAX_EXAMPLES = 4096


def declare_option(
    default: Any,
    help: str,
    type: type = str,
    *,
    choices: Any = None,
    bounds: tuple[float, float] = (-math.inf, math.inf),
    multiple: bool = False,
    flag: str | None = None,
    metavar: str | None = None,
) -> Any:
    """Declare a dataclass field with the metadata that validation and the command line need.

    Args:
        type: of one value on the command line. A single bool, int or float is also validated.
        choices: a `Literal` of the allowed values.
        bounds: the inclusive range of a number.
        multiple: on the command line, values are separated by commas and accumulate when the option is repeated.
        flag: the command-line spelling, if it is not the field's name with dashes.
    """
    metadata = {"help": help, "type": type, "choices": get_args(choices), "bounds": bounds, "multiple": multiple}
    return field(default=default, metadata=metadata | {"flag": flag, "metavar": metavar})


def check_number(name: str, value: Any, kind: type, low: float = -math.inf, high: float = math.inf) -> None:
    """Raise unless `value` is an int or a float, as `kind` says, in [low, high]."""
    is_number = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if is_number and low <= value <= high:
        return
    limits = "" if low == -math.inf else f" of at least {low:,}" if high == math.inf else f" from {low:,} to {high:,}"
    raise ValueError(f"{name} must be a {'whole number' if kind is int else 'number'}{limits}, not {value!r}.")


def check_bool(name: str, value: Any) -> None:
    # NumPy's bool is no subclass of Python's.
    if type(value).__name__ != "bool":
        raise ValueError(f"{name} must be True or False, not {value!r}.")


def check_horizon(horizon: int) -> None:
    check_number("The horizon (prediction_length)", horizon, int, 1, MAX_HORIZON)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Validates each field against its metadata."""

    def __post_init__(self) -> None:
        for option in fields(self):
            name, value, metadata = option.name, getattr(self, option.name), option.metadata
            if not metadata or metadata["multiple"] or (value is None and option.default is None):
                continue
            if metadata["choices"] and value not in metadata["choices"]:
                raise ValueError(f"{name} must be {' or '.join(map(repr, metadata['choices']))}, not {value!r}.")
            if metadata["type"] is bool:
                check_bool(name, value)
            elif metadata["type"] in (int, float):
                check_number(name, value, metadata["type"], *metadata["bounds"])

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Build the options from those arguments of a method or a command that have a field here."""
        return cls(**{option.name: arguments[option.name] for option in fields(cls) if option.name in arguments})


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """How the model runs."""

    device: Any = declare_option(None, "Such as cpu or cuda:1. Default: CUDA when present.")
    precision: Precision | None = declare_option(None, "Default: the fastest on this hardware.", choices=Precision)
    max_examples: int | None = declare_option(
        None, "Windows, and related series, that a forecast may use.", int, bounds=(0, MAX_EXAMPLES)
    )
    seed: int = declare_option(0, "For the sampling of examples and paths.", int, bounds=(0, math.inf))


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    """How to read a table. A column left at its default name is also searched for under its common synonyms."""

    id_column: Columns = declare_option(ID, "The column that names the series, or several: store,item.", multiple=True)
    timestamp_column: Columns = declare_option(TIME, "The column of dates, or its parts: year,month.", multiple=True)
    target: Columns = declare_option(TARGET, "The column of values, or several: units,revenue.", multiple=True)
    freq: str | None = declare_option(None, "Such as h, D, B, W, MS or QS. Default: from the dates.")
    missing: Missing | None = declare_option(None, "What an absent row means.", choices=Missing)
    aggregate: Aggregate | None = declare_option(None, "Combine rows of one series and date.", choices=Aggregate)
    totals: Totals | None = declare_option(None, "For a series that is the sum of others.", choices=Totals)
    decimal: DecimalMark | None = declare_option(None, "The decimal mark, where it is ambiguous.", choices=DecimalMark)
    day_first: bool | None = declare_option(
        None, "How to read 01/02/2024, where it is ambiguous.", bool, flag="--day-first/--month-first"
    )
    availability: str | None = declare_option(
        None, "A column that is 0 or false where a series was out of stock.", metavar="COLUMN"
    )


@dataclass(frozen=True, kw_only=True)
class ForecastOptions(Options):
    """What a forecast is conditioned on. Where Python passes a frame, the command line passes a file."""

    examples: Any = declare_option(
        "auto", "Learn from these series, from FILE's own (default), or from none.", metavar="FILE|auto|none"
    )
    future_df: Any = declare_option(
        None, "Plans for the steps ahead. Their columns are known ahead.", flag="--future", metavar="FILE"
    )
    covariates: Columns = declare_option((), "Past-only and static columns: visits,format.", multiple=True)
    known: Columns = declare_option((), "Columns that are known ahead: price,promotion.", multiple=True)
    holidays: Any = declare_option(
        None, "Such as DE or DE-BY, a column of codes, or a file of events.", metavar="CODE|COLUMN|FILE"
    )
    hierarchy: str | Sequence[Hashable] = declare_option(
        (), "Also forecast the totals by these columns, and make them add up.", multiple=True
    )
    group_column: str | None = declare_option(None, "Series learn only from their own group.")
    season: Season = declare_option(
        None, "Steps in a cycle, or in a short and a long one. Default: from the frequency.", float, multiple=True
    )
    align: Align = declare_option("calendar", "Match examples by date, or by age since launch.", choices=Align)
    like: Like = declare_option(
        (), "The series that a new product should resemble.", multiple=True, metavar="[NEW=]ID,ID"
    )
    discontinued: str | Sequence[Any] = declare_option(
        (), "Series to forecast as zero: their ids, or a flag column.", multiple=True, metavar="ID,ID|COLUMN"
    )
    keep_outliers: bool = declare_option(False, "Keep implausible values, such as 999999 among hundreds.", bool)


@dataclass(frozen=True, kw_only=True)
class OutputOptions(Options):
    """The quantile levels and bounds of the output."""

    quantile_levels: Sequence[float] = declare_option(
        DEFAULT_LEVELS, "Such as 0.025,0.5,0.975. Default: the nine deciles.", float, multiple=True
    )
    lower: float | None = declare_option(None, "No forecast goes below this. It replaces the floor at zero.", float)
    upper: float | None = declare_option(None, "No forecast goes above this.", float)
    whole_numbers: bool = declare_option(False, "Round, for counts.", bool)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(0 < level < 1 for level in self.levels):
            raise ValueError(f"Quantile levels must lie between 0 and 1, not {list(self.levels)}.")
        lower, upper = self.limits
        if not lower <= upper or lower == math.inf or upper == -math.inf:
            raise ValueError(f"No forecast fits between lower={self.lower} and upper={self.upper}.")

    @property
    def levels(self) -> tuple[float, ...]:
        """The distinct quantile levels, in ascending order."""
        try:
            return tuple(sorted({float(level) for level in self.quantile_levels}))
        except TypeError, ValueError:
            raise ValueError(f"Quantile levels must be a list of numbers, not {self.quantile_levels!r}.") from None

    @property
    def limits(self) -> tuple[float, float]:
        lower = -math.inf if self.lower is None else self.lower
        upper = math.inf if self.upper is None else self.upper
        if not self.whole_numbers:
            return lower, upper
        return lower if math.isinf(lower) else math.ceil(lower), upper if math.isinf(upper) else math.floor(upper)


@dataclass(frozen=True, kw_only=True)
class SimulationOptions(Options):
    paths: int = declare_option(DEFAULT_PATHS, "Sample paths behind --by and --over.", int, bounds=(1, MAX_PATHS))


@dataclass(frozen=True, kw_only=True)
class SummaryOptions(Options):
    """The arguments of `Paths.summary`."""

    by: str | Sequence[Hashable] | None = declare_option(
        None, "Write the totals by these columns, or the grand total.", multiple=True, metavar="COLUMN,COLUMN|total"
    )
    over: int | str = declare_option(
        1, "Combine so many steps into one row, or each series' own lead time.", metavar="STEPS|COLUMN"
    )
    statistic: Statistic = declare_option("sum", "How --over combines them.", choices=Statistic)


@dataclass(frozen=True, kw_only=True)
class BacktestOptions(Options):
    origins: int | None = declare_option(None, "Past dates to forecast from. Default: 3.", int, bounds=(1, math.inf))
    cutoffs: Any = declare_option((), "Or name them, as the last dates known: 2024-03-01,2024-09-01.", multiple=True)
    ages: int | Sequence[int] = declare_option(
        (), "Replay past launches so many steps in: 0,2,4. Age 0 tests --like.", int, multiple=True
    )
    over: int | str = declare_option(
        1, "Test totals over so many steps, or over each series' own lead time.", metavar="STEPS|COLUMN"
    )
    baseline: Any = declare_option(None, "Another model's cross-validation table, to compare with.", metavar="FILE")


@dataclass(frozen=True, kw_only=True)
class ExplainOptions(Options):
    item: Any = declare_option(None, "The series to explain.")
    top: int = declare_option(5, "Related series to name.", int, bounds=(0, 100))


@dataclass(frozen=True, kw_only=True)
class FinetuneOptions(Options):
    method: FinetuneMethod = declare_option("lora", "Which weights to train.", choices=FinetuneMethod)
    steps: int | None = declare_option(None, "The most optimizer steps.", int, bounds=(1, math.inf))
    seconds: float | None = declare_option(
        None, "The time limit. Default: 120, or none with --steps.", float, bounds=(0.001, math.inf)
    )
