"""Public holidays and a user's own events, as a categorical column that is known ahead.

A label has one line for the step itself and one for each of the next MAX_EVENT_OFFSET days (steps, if those are
longer), so an event just past the horizon still affects it. A line lists the events, once for each of their days.
"""

import re
import statistics
from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from icf.core.notes import emit_note
from icf.core.panel import Column, Panel, concatenate_ranges
from icf.covariates.smoothing import SeasonalWindows
from icf.io.dates import is_date_column, parse_times
from icf.io.reshape import to_pandas
from icf.io.table import Table

HOLIDAY_COLUMN = "holidays"
MAX_EVENT_OFFSET = 3
OBSERVED_SUFFIX = " (observed)"
COUNTRY_CODE = re.compile(r"[A-Za-z]{2,3}(-.+)?")
DAY_SECONDS, FRIDAY = 86_400, 4
MAX_DAILY_STEP = 3  # days, as over a weekend; longer steps aggregate days
# Always loaded, so that a holiday has the same name in every table. Outside them, India's calendar warns.
REFERENCE_YEARS = range(2001, 2036)
MAX_SUBSTITUTE_DAYS = 7  # between a substituted day off and its holiday
ANNIVERSARY_DAYS = (364, 365, 366, 371)  # to the same date, or the same n-th weekday, a year later

# The en_US labels of the `holidays` package.
_ESTIMATED = re.compile(r" \(estimated\)|, estimated(?=\))")
_OBSERVED = re.compile(
    r"^(?:Day off for|Alternative holiday for|Monday following|Day after the) | \((?:observed|substitute day|in lieu)\)"
)
_SUBSTITUTED = re.compile(r"Day off(?: \(substituted.*)?|Bridge Public Holiday")


def to_local_seconds(times: pd.Index) -> np.ndarray | None:
    """Seconds since 1970 on the local clock; None for an integer index."""
    if isinstance(times, pd.PeriodIndex):
        times = times.to_timestamp()
    if not isinstance(times, pd.DatetimeIndex):
        return None
    return times.tz_localize(None).to_numpy().astype("M8[s]").astype(np.int64)


def to_local_days(times: pd.Index) -> np.ndarray | None:
    seconds = to_local_seconds(times)
    return None if seconds is None else seconds // DAY_SECONDS


def append_future(panel: Panel, past: np.ndarray, future: np.ndarray) -> np.ndarray:
    """Interleave to the layout of a covariate: each series' past, then its equal share of `future`."""
    return np.insert(past, np.repeat(panel.offsets + panel.lengths, len(future) // len(panel)), future)


def parse_event_label(label: str) -> list[list[str]]:
    """The event names in each line of a label. Catalogs of formats 1 and 2 store the package's own labels."""
    return [line.split("; ") if line else [] for line in _ESTIMATED.sub("", label).split("\n")]


def build_holiday_column(holidays: Any, table: Table, horizon: int) -> Column:
    """`holidays` is a country code, the name of a column of codes, or a frame of events."""
    panel, stride = table.panel, SeasonalWindows.from_seasons(table.panel.seasons).steps_per_day
    ahead = horizon + MAX_EVENT_OFFSET * stride
    past, future = (np.asarray(to_local_seconds(t)) for t in (table.get_step_times(), table.get_future_times(ahead)))
    lengths = panel.lengths + ahead
    starts, stops = _get_step_intervals(append_future(panel, past, future), lengths, table.times)
    steps = concatenate_ranges(np.cumsum(lengths) - lengths, panel.lengths + horizon)
    if isinstance(holidays, str):
        calendar_indices, codes = pd.factorize(_get_country_codes(holidays, table))
        first, last = np.array([starts.min(), stops[steps].max() - 1], "M8[s]").astype("M8[Y]").astype(int) + 1970
        calendars = [_get_public_holidays(str(code), range(first, last + 1)) for code in codes]
    else:
        calendar_indices, calendars = np.zeros(len(panel), np.int64), [_read_events(holidays, table)]
    lines, line_indices = {"": 0}, np.zeros(len(starts), np.int64)
    step_calendars = np.repeat(calendar_indices, lengths)
    for index, events in enumerate(calendars):
        selected = step_calendars == index
        line_indices[selected] = _match_events(events, starts[selected], stops[selected], lines)
    offsets, combined = stride * np.arange(MAX_EVENT_OFFSET + 1), np.zeros_like(steps)
    for offset in offsets:
        combined = pd.factorize(combined * len(lines) + line_indices[steps + offset])[0]
    first_steps = steps[np.unique(combined, return_index=True)[1]]
    labels = np.array(list(lines), object)[line_indices[first_steps[:, None] + offsets]]
    return Column("known", combined.astype(np.float64), tuple(map("\n".join, labels)))


def _get_step_intervals(seconds: np.ndarray, lengths: np.ndarray, times: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    """Each step's [start, stop) in seconds. A month's last day, or a week's Friday to Sunday, ends its step."""
    firsts = np.cumsum(lengths) - lengths
    step_seconds = int(np.median(np.delete(np.diff(seconds), firsts[1:] - 1)))
    if step_seconds < DAY_SECONDS:
        return seconds, seconds + step_seconds
    days = seconds // DAY_SECONDS
    if step_seconds <= MAX_DAILY_STEP * DAY_SECONDS:
        return days * DAY_SECONDS, days * DAY_SECONDS + step_seconds
    before, after = np.diff(days, prepend=0), np.diff(days, append=0)
    before[firsts], after[firsts + lengths - 1] = after[firsts], before[firsts + lengths - 1]
    is_weekly = (after % 7 == 0).all()
    if isinstance(times, pd.DatetimeIndex) and (times.day_of_week >= FRIDAY if is_weekly else times.day >= 26).all():
        return (days - before + 1) * DAY_SECONDS, (days + 1) * DAY_SECONDS
    return days * DAY_SECONDS, (days + after) * DAY_SECONDS


def _match_events(events: pd.DataFrame, starts: np.ndarray, stops: np.ndarray, lines: dict[str, int]) -> np.ndarray:
    """For each step, the index in `lines` of the events that overlap it. New lines are added to `lines`."""
    starts, firsts, inverse = np.unique(starts, return_index=True, return_inverse=True)
    lows, highs = np.searchsorted(stops[firsts], events["start"], "right"), np.searchsorted(starts, events["stop"])
    names, line_indices = defaultdict(list), np.zeros(len(starts), np.int64)
    for name, low, high in zip(events["name"], lows, highs, strict=True):
        for step in range(low, high):
            names[step].append(name)
    for step, step_names in names.items():
        line_indices[step] = lines.setdefault("; ".join(sorted(step_names)), len(lines))
    return line_indices[inverse]


def _get_country_codes(holidays: str, table: Table) -> pd.Series:
    if holidays not in table.covariates:
        return pd.Series(holidays, range(len(table.panel)))
    by_series = table.covariates[holidays].groupby(table.row_series)
    if (is_mixed := by_series.nunique() != 1).any():
        raise ValueError(f"Series {table.names[is_mixed.argmax()]!r} needs one country code in {holidays!r}.")
    return by_series.first()


def _get_public_holidays(code: str, years: range) -> pd.DataFrame:
    loaded = range(min(years.start, REFERENCE_YEARS.start), max(years.stop + 1, REFERENCE_YEARS.stop))
    events = load_public_holidays(code, loaded)
    if missing := sorted(set(years) - set(events["year"])):
        emit_note(
            f"The holidays package has no holidays for {code!r} in {', '.join(map(str, missing))}, so all days "
            "there count as ordinary. To supply them, pass a table of events as holidays."
        )
    return events


@lru_cache(maxsize=256)
def load_public_holidays(code: str, years: range) -> pd.DataFrame:
    """A row for each holiday and day, with one name for a holiday whatever its label in that year."""
    calendar, actual = (_create_calendar(code, years, observed) for observed in (True, False))
    actual_names = {_ESTIMATED.sub("", name) for day in actual for name in actual.get_list(day)}
    rows = [(day, day.year, _ESTIMATED.sub("", name)) for day in sorted(calendar) for name in calendar.get_list(day)]
    days = np.array([day for day, _, _ in rows], "M8[D]").astype(np.int64)
    labels = np.array([label for _, _, label in rows], object)
    names = np.array([_OBSERVED.sub("", label) for label in labels], object)
    is_substituted = np.array([name not in actual_names or bool(_SUBSTITUTED.fullmatch(name)) for name in names], bool)
    is_observed = (names != labels) | is_substituted
    for row in np.flatnonzero(is_substituted):
        # The longest holiday nearby, or else the nearest.
        distances = np.where(is_substituted, np.inf, np.abs(days - days[row]))
        nearby = names[np.argsort(distances, kind="stable")[: (distances <= MAX_SUBSTITUTE_DAYS).sum()]]
        names[row] = statistics.mode(nearby) if len(nearby) else "Day off"
    # A name that starts exactly a year after another one ends is the same holiday, renamed.
    spans = pd.Series(days[~is_observed]).groupby(names[~is_observed]).agg(["min", "max"]).sort_values("min")
    annual = spans[spans["max"] - spans["min"] >= min(ANNIVERSARY_DAYS)]
    for name, last_day in annual["max"].items():
        if len(successors := annual.index[(annual["min"] - last_day).isin(ANNIVERSARY_DAYS)]):
            names[names == name] = successors[0]
    names[is_observed] += OBSERVED_SUFFIX
    columns = {"name": names, "start": days * DAY_SECONDS, "stop": (days + 1) * DAY_SECONDS}
    return pd.DataFrame(columns | {"year": [year for _, year, _ in rows]}).drop_duplicates()


def _create_calendar(code: str, years: range, observed: bool) -> Any:
    import holidays  # slow to import, and few forecasts need it

    country, _, region = code.strip().partition("-")
    try:
        calendar = holidays.country_holidays(country.upper()) if COUNTRY_CODE.fullmatch(code.strip()) else None
    except NotImplementedError, TypeError:  # TypeError: the name is one of the package's constants, such as MAY
        calendar = None
    if calendar is None:
        raise ValueError(
            f"Unknown holidays {code!r}. "
            "Give a country such as DE, a region such as DE-BY, a column of such codes, or a table of events."
        )
    regions = {name.casefold(): name for name in (*calendar.subdivisions_aliases, *calendar.subdivisions)}
    if region and region.casefold() not in regions:
        listed = ", ".join(calendar.subdivisions) or "none"
        raise ValueError(f"Unknown holidays {code!r}. The regions of {country.upper()} are {listed}.")
    subdivision = regions.get(region.casefold())
    return holidays.country_holidays(country.upper(), subdivision, years, observed=observed, language="en_US")


def _read_events(events: Any, table: Table) -> pd.DataFrame:
    """An event lasts the whole day, unless a row with its name has a time of day."""
    if not hasattr(events, "columns"):
        raise ValueError(f"holidays must be a country code, a column of codes or a frame of events, not {events!r}.")
    frame = to_pandas(events)
    dated = [name for name in frame if frame[name].dtype.kind not in "iufb" and is_date_column(frame[name])]
    if len(dated) != 1 or frame.shape[1] > 2:
        raise ValueError(
            f"The events need a row for each day, with a date and at most a name, not the columns {list(frame)}. "
            "For events of single series, add a column to the history and to the plans."
        )
    times = parse_times(frame[dated[0]], table.options.day_first, lambda row: f"Row {frame.index[row]} of the events")
    cells = frame.drop(columns=dated).iloc[:, 0] if frame.shape[1] > 1 else pd.Series("event", frame.index)
    names = np.array(["event" if pd.isna(cell) else " ".join(str(cell).split()) or "event" for cell in cells], object)
    starts = np.asarray(to_local_seconds(times))
    is_timed = np.isin(names, names[starts % DAY_SECONDS > 0])
    if getattr(times, "tz", None) and (zone := getattr(table.times, "tz", None)):
        starts = np.where(is_timed, np.asarray(to_local_seconds(pd.DatetimeIndex(times).tz_convert(zone))), starts)
    stops = starts + np.where(is_timed, 1, DAY_SECONDS)
    return pd.DataFrame({"name": names, "start": starts, "stop": stops}).drop_duplicates()
