"""Calendars: how times map to steps, how they continue, which seasons they imply, and how to infer one."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from pandas.tseries import offsets
from pandas.tseries.frequencies import to_offset

from icf.core.panel import Seasons

DAY = 86_400_000_000  # microseconds, the unit of all clock arithmetic here
WEEK = 7 * DAY
SECOND = 1_000_000
FIRST_MONDAY = 4 * DAY  # of 1970
YEAR_DAYS = 365.25
# Frequency aliases that pandas has removed, and users' scripts still hold.
_LEGACY_ALIASES = {"H": "h", "T": "min", "S": "s", "M": "ME", "Q": "QE", "Y": "YE", "A": "YE"}
_LEGACY_ALIASES |= {"AS": "YS", "d": "D", "w": "W", "L": "ms", "U": "us", "N": "ns", "BH": "bh", "CBH": "cbh"}
_LEGACY_ALIASES |= {"BM": "BME", "CBM": "CBME", "SM": "SME", "BQ": "BQE", "BA": "BYE", "BY": "BYE", "BAS": "BYS"}
_MONTHS_PER_RULE = {"MS": 1, "ME": 1, "QS": 3, "QE": 3, "YS": 12, "YE": 12}

STEP_TOLERANCE = 1e-4  # of a step
CLOSURE_SIGNIFICANCE = 0.05  # the p-value below which recurring gaps are a closure
_FISCAL_WEEKS = [(4, 4, 5), (4, 5, 4), (5, 4, 4), (4,), (13,), (52,)]


class Calendar(ABC):
    """A regular grid of times. Two times of one series lie a whole number of steps apart."""

    stored_name: ClassVar[str] = ""  # saved catalogs hold it, so it never changes
    dtype_kind: ClassVar[str] = "M"  # of the times

    @property
    def grid(self) -> str:
        """The serialized calendar. It is equal for calendars whose steps are comparable."""
        parameters = (value for name, value in vars(self).items() if name not in ("wall", "_slots"))  # derivable
        return " ".join([self.stored_name, *(",".join(map(str, np.atleast_1d(value))) for value in parameters)])

    def accepts(self, times: pd.Index) -> bool:
        return bool(times.dtype.kind == self.dtype_kind)

    @abstractmethod
    def to_steps(self, times: pd.Index, series: np.ndarray) -> np.ndarray:
        """Convert times to step counts. `series` holds each row's series index, and is sorted."""

    @abstractmethod
    def shift_times(self, times: pd.Index, series: np.ndarray, indices: np.ndarray, deltas: np.ndarray) -> pd.Index:
        """For each series in `indices`, compute the time that lies `deltas` steps after its last row."""

    def get_future_times(self, times: pd.Index, series: np.ndarray, horizon: int) -> pd.Index:
        """Compute the `horizon` times that follow each series' last, series by series."""
        indices, deltas = np.divmod(np.arange((series[-1] + 1) * horizon), horizon)
        return self.shift_times(times, series, indices, deltas + 1)

    @property
    @abstractmethod
    def seasons(self) -> Seasons: ...

    @property
    @abstractmethod
    def name(self) -> str:
        """As in "three monthly series"."""


@dataclass(frozen=True)
class IntegerCalendar(Calendar):
    """Integer time."""

    stored_name, dtype_kind = "Counter", "i"
    name = "numbered"
    seasons = Seasons()
    stride: int

    def to_steps(self, times: pd.Index, series: np.ndarray) -> np.ndarray:
        return times.to_numpy(np.int64) / self.stride

    def shift_times(self, times: pd.Index, series: np.ndarray, indices: np.ndarray, deltas: np.ndarray) -> pd.Index:
        return pd.Index(times.to_numpy(np.int64)[find_last_rows(series)][indices] + self.stride * deltas)


@dataclass(frozen=True)
class FiscalPeriodCalendar(Calendar):
    """Fiscal periods known only by their year and number, as in 202413."""

    stored_name, dtype_kind = "Numbered", "i"
    name = "fiscal-period"
    per_year: int

    def to_steps(self, times: pd.Index, series: np.ndarray) -> np.ndarray:
        years, numbers = np.divmod(times.to_numpy(np.int64) - 1, 100)
        return years * self.per_year + numbers - 0.5 * (numbers >= self.per_year)

    def shift_times(self, times: pd.Index, series: np.ndarray, indices: np.ndarray, deltas: np.ndarray) -> pd.Index:
        last = self.to_steps(times, series)[find_last_rows(series)].astype(np.int64)
        years, numbers = np.divmod(last[indices] + deltas, self.per_year)
        return pd.Index(100 * years + numbers + 1)

    @property
    def seasons(self) -> Seasons:
        return Seasons(self.per_year, self.per_year)


@dataclass(frozen=True)
class ClockCalendar(Calendar):
    """A fixed duration, either elapsed or, for `wall`, as the local clock shows it."""

    stored_name = "Clock"
    stride: int
    wall: bool

    def to_steps(self, times: pd.Index, series: np.ndarray) -> np.ndarray:
        return to_microseconds(times, self.wall) / self.stride

    def shift_times(self, times: pd.Index, series: np.ndarray, indices: np.ndarray, deltas: np.ndarray) -> pd.Index:
        last = to_microseconds(times[find_last_rows(series)], self.wall)
        return from_microseconds(last[indices] + self.stride * deltas, times, self.wall)

    @property
    def seasons(self) -> Seasons:
        days = self.stride / DAY
        if days < 1:
            return Seasons(1 / days, 7 / days)
        year = max(YEAR_DAYS / days, 1)
        return Seasons(7 if days == 1 else year, year)

    @property
    def name(self) -> str:
        units = {"week": WEEK, "day": DAY, "hour": 3600 * SECOND, "minute": 60 * SECOND, "second": SECOND}
        unit, size = next((pair for pair in units.items() if self.stride % pair[1] == 0), ("microsecond", 1))
        count = f"{self.stride // size}-{unit}"
        return {"1-week": "weekly", "1-day": "daily", "1-hour": "hourly"}.get(count, count)


@dataclass(frozen=True)
class BusinessDayCalendar(Calendar):
    """Days of a week that has fixed days off; `mask` runs from Monday."""

    stored_name = "Workdays"
    mask: str = "1111100"

    def to_steps(self, times: pd.Index, series: np.ndarray) -> np.ndarray:
        days = (to_microseconds(times, wall=True) // DAY).astype("M8[D]")
        count = np.busday_count(np.datetime64(0, "D"), days, self.mask)
        # Half a step off the grid, so that a day off is reported as irregular.
        return count - 0.5 * ~np.is_busday(days, self.mask)

    def shift_times(self, times: pd.Index, series: np.ndarray, indices: np.ndarray, deltas: np.ndarray) -> pd.Index:
        days, clock = np.divmod(to_microseconds(times[find_last_rows(series)], wall=True)[indices], DAY)
        days = np.busday_offset(days.astype("M8[D]"), deltas, "backward", self.mask)
        return from_microseconds(days.astype(np.int64) * DAY + clock, times, wall=True)

    @property
    def seasons(self) -> Seasons:
        week = self.mask.count("1")
        return Seasons(week, week * YEAR_DAYS / 7)

    @property
    def name(self) -> str:
        return "business-day" if self == BusinessDayCalendar() else f"{self.mask.count('1')}-days-a-week"


@dataclass(frozen=True)
class BusinessHourCalendar(Calendar):
    """The same local times each week, with nights or days off between them."""

    stored_name = "OpeningHours"
    slots: tuple[int, ...]  # seconds from Monday's midnight, in order

    @cached_property
    def _slots(self) -> np.ndarray:
        return np.array(self.slots) * SECOND

    def to_steps(self, times: pd.Index, series: np.ndarray) -> np.ndarray:
        weeks, within = np.divmod(to_microseconds(times, wall=True) - FIRST_MONDAY, WEEK)
        return weeks * len(self.slots) + self._slots.searchsorted(within) - 0.5 * ~np.isin(within, self._slots)

    def shift_times(self, times: pd.Index, series: np.ndarray, indices: np.ndarray, deltas: np.ndarray) -> pd.Index:
        last = self.to_steps(times[find_last_rows(series)], series).astype(np.int64)
        weeks, slots = np.divmod(last[indices] + deltas, len(self.slots))
        return from_microseconds(FIRST_MONDAY + weeks * WEEK + self._slots[slots], times, wall=True)

    @property
    def seasons(self) -> Seasons:
        daily = np.unique(self._slots // DAY, return_counts=True)[1]
        return Seasons(int(daily[0]) if len(set(daily)) == 1 else len(self.slots), len(self.slots))

    @property
    def name(self) -> str:
        return f"{ClockCalendar(int(np.diff(self._slots).min(initial=WEEK)), wall=True).name} (opening hours)"


@dataclass(frozen=True)
class FiscalWeekCalendar(Calendar):
    """Periods of whole weeks, such as 4-4-5. A 53rd week is known only once the table shows it."""

    stored_name = "Fiscal"
    name = "fiscal-period"
    origin: int  # the date of period 0, in days since 1970
    weeks: tuple[int, ...]  # from each date to the next, repeated
    long_periods: tuple[int, ...] = ()  # the periods that follow a 53rd week

    def get_days(self, periods: np.ndarray) -> np.ndarray:
        cycles, within = np.divmod(periods, len(self.weeks))
        weeks = cycles * sum(self.weeks) + np.cumsum([0, *self.weeks])[within]
        return self.origin + 7 * (weeks + np.searchsorted(self.long_periods, periods, "right"))

    def to_steps(self, times: pd.Index, series: np.ndarray) -> np.ndarray:
        days = to_microseconds(times, wall=True) // DAY
        radius = np.abs(days - self.origin).max() // (7 * min(self.weeks)) + 1
        dates = self.get_days(np.arange(-radius, radius + 1))
        return dates.searchsorted(days) - radius - 0.5 * ~np.isin(days, dates)

    def shift_times(self, times: pd.Index, series: np.ndarray, indices: np.ndarray, deltas: np.ndarray) -> pd.Index:
        last = times[find_last_rows(series)]
        days = self.get_days(self.to_steps(last, series).astype(np.int64)[indices] + deltas)
        return from_microseconds(days * DAY + to_microseconds(last, wall=True)[indices] % DAY, times, wall=True)

    @property
    def seasons(self) -> Seasons:
        year = 52 * len(self.weeks) / sum(self.weeks)
        return Seasons(len(self.weeks) if len(self.weeks) > 1 else year, year)


@dataclass(frozen=True)
class MonthCalendar(Calendar):
    """Months, quarters or years. Each series keeps its day of the month, or the month's end."""

    stored_name = "Months"
    stride: int

    def to_steps(self, times: pd.Index, series: np.ndarray) -> np.ndarray:
        months, days, _ = _split_months(times)
        anchors = _find_anchor_days(months, days, series)[series]
        on_anchor = days == np.minimum(anchors, _get_last_days(months))
        return (months + np.where(on_anchor, anchors, days) / 32) / self.stride

    def shift_times(self, times: pd.Index, series: np.ndarray, indices: np.ndarray, deltas: np.ndarray) -> pd.Index:
        months, days, clock = _split_months(times)
        anchors, last = _find_anchor_days(months, days, series)[indices], find_last_rows(series)[indices]
        months = months[last] + self.stride * deltas
        days = _get_first_days(months) + np.minimum(anchors, _get_last_days(months))
        return from_microseconds(days * DAY + clock[last], times, wall=True)

    @property
    def seasons(self) -> Seasons:
        year = max(12 / self.stride, 1)
        return Seasons(year, year)

    @property
    def name(self) -> str:
        return {1: "monthly", 3: "quarterly", 12: "yearly"}.get(self.stride, f"{self.stride}-month")


@dataclass(frozen=True)
class OffsetCalendar(Calendar):
    """Any other pandas frequency, such as business month ends or half months."""

    stored_name = "Offsets"
    offset: offsets.BaseOffset

    @property
    def grid(self) -> str:
        return f"{self.stored_name} {self.offset.freqstr}"

    def to_steps(self, times: pd.Index, series: np.ndarray) -> np.ndarray:
        # Counting from one fixed year puts separate tables on the same grid.
        first = times.min()
        anchor = first.replace(year=min(first.year, 1970), month=1, day=1)
        grid = pd.date_range(anchor, times.max() + self.offset, freq=self.offset)
        return grid.searchsorted(times) - 0.5 * ~times.isin(grid)

    def shift_times(self, times: pd.Index, series: np.ndarray, indices: np.ndarray, deltas: np.ndarray) -> pd.Index:
        last = times[find_last_rows(series)]
        # Some offsets cannot be multiplied by 0.
        before, after = (int(steps) * self.offset for steps in (deltas.min(initial=-1), deltas.max(initial=1)))
        grid = pd.date_range(last.min() + before, last.max() + after, freq=self.offset)
        return grid[grid.searchsorted(last, "right")[indices] - 1 + deltas]

    @property
    def seasons(self) -> Seasons:
        year = len(pd.date_range("2001-01-01", "2001-12-31", freq=self.offset))
        return Seasons(year, year) if 1 < year <= 53 else Seasons()

    @property
    def name(self) -> str:
        return repr(self.offset.freqstr)


@dataclass(frozen=True)
class PeriodCalendar(Calendar):
    """pandas periods, counted by the calendar of their starts."""

    starts: Calendar

    @property
    def grid(self) -> str:
        return self.starts.grid

    def accepts(self, times: pd.Index) -> bool:
        return isinstance(times, pd.PeriodIndex)

    def to_steps(self, times: pd.Index, series: np.ndarray) -> np.ndarray:
        return self.starts.to_steps(to_timestamps(times), series)

    def shift_times(self, times: pd.Index, series: np.ndarray, indices: np.ndarray, deltas: np.ndarray) -> pd.Index:
        periods = pd.PeriodIndex(times)
        starts = self.starts.shift_times(periods.to_timestamp(), series, indices, deltas)
        return pd.DatetimeIndex(starts).to_period(periods.freq)

    @property
    def seasons(self) -> Seasons:
        return self.starts.seasons

    @property
    def name(self) -> str:
        return self.starts.name


def parse_offset(freq: str | offsets.BaseOffset) -> offsets.BaseOffset:
    if isinstance(freq, str):
        freq = re.sub(r"[A-Za-z]+", lambda unit: _LEGACY_ALIASES.get(unit[0], unit[0]), freq, count=1)
    try:
        offset = to_offset(freq)
    except ValueError:
        raise ValueError(f"Unknown freq {freq!r}. Use one such as h, D, B, W, MS or QS.") from None
    if offset.n < 1 or (isinstance(offset, offsets.Tick) and offset.nanos < 1000):
        raise ValueError(f"freq must step forward in time by at least a microsecond, not {freq!r}.")
    return offset


def calendar_from_freq(freq: str | offsets.BaseOffset) -> Calendar:
    offset = parse_offset(freq)
    if months := _MONTHS_PER_RULE.get(offset.rule_code.split("-")[0]):
        return MonthCalendar(offset.n * months)
    if isinstance(offset, offsets.Day | offsets.Week):
        return ClockCalendar(offset.n * DAY * (7 if isinstance(offset, offsets.Week) else 1), wall=True)
    if isinstance(offset, offsets.Tick):
        return ClockCalendar(offset.nanos // 1000, wall=False)
    if isinstance(offset, offsets.BusinessHour) and offset.n == 1 and not getattr(offset, "holidays", None):
        week = pd.date_range("1970-01-05", "1970-01-12", freq=offset, inclusive="left")
        return BusinessHourCalendar(tuple(((to_microseconds(week, wall=True) - FIRST_MONDAY) // SECOND).tolist()))
    return BusinessDayCalendar() if offset == offsets.BusinessDay() else OffsetCalendar(offset)


def parse_calendar(grid: str) -> Calendar:
    """Invert `Calendar.grid`."""
    stored_name, parameters = grid.split(" ", 1)
    calendar: Any = {subclass.stored_name: subclass for subclass in Calendar.__subclasses__()}[stored_name]
    if calendar in (OffsetCalendar, BusinessDayCalendar):
        return calendar(parse_offset(parameters) if calendar is OffsetCalendar else parameters)
    first, *rest = (tuple(int(number) for number in part.split(",") if number) for part in parameters.split(" "))
    if calendar is ClockCalendar:
        return ClockCalendar(first[0], wall=first[0] % DAY == 0)
    return calendar(first if calendar is BusinessHourCalendar else first[0], *rest)


def find_first_rows(series: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(series, prepend=-1))


def find_last_rows(series: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(series, append=-1))


def to_timestamps(times: pd.Index) -> pd.DatetimeIndex:
    return times.to_timestamp() if isinstance(times, pd.PeriodIndex) else pd.DatetimeIndex(times)


def to_microseconds(times: pd.Index, wall: bool) -> np.ndarray:
    """Count from 1970: in local time if `wall`, and otherwise in UTC."""
    timestamps = to_timestamps(times)
    if timestamps.tz is not None:
        timestamps = timestamps.tz_localize(None) if wall else timestamps.tz_convert(None)
    return timestamps.to_numpy().astype("M8[us]", copy=False).view(np.int64)


def from_microseconds(microseconds: np.ndarray, template: pd.Index, wall: bool) -> pd.Index:
    template = to_timestamps(template[:1])
    timestamps = pd.DatetimeIndex(microseconds.astype("M8[us]"))
    if template.tz is not None and wall:
        is_dst = np.ones(len(timestamps), dtype=bool)
        timestamps = timestamps.tz_localize(template.tz, ambiguous=is_dst, nonexistent="shift_forward")
    elif template.tz is not None:
        timestamps = timestamps.tz_localize("UTC").tz_convert(template.tz)
    past_nanosecond_range = template.unit == "ns" and timestamps.max().year >= pd.Timestamp.max.year
    return timestamps if past_nanosecond_range else timestamps.as_unit(template.unit)


def _split_months(times: pd.Index) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split into months since 1970, day of the month from 0, and time of day."""
    days, clock = np.divmod(to_microseconds(times, wall=True), DAY)
    months = days.astype("M8[D]").astype("M8[M]").astype(np.int64)
    return months, days - _get_first_days(months), clock


def _get_first_days(months: np.ndarray) -> np.ndarray:
    return months.astype("M8[M]").astype("M8[D]").astype(np.int64)


def _get_last_days(months: np.ndarray) -> np.ndarray:
    return _get_first_days(months + 1) - _get_first_days(months) - 1


def _find_anchor_days(months: np.ndarray, days: np.ndarray, series: np.ndarray) -> np.ndarray:
    """Find each series' zero-based day of the month: 30 if it is dated at month ends."""
    firsts = find_first_rows(series)
    at_ends = np.logical_and.reduceat(days == _get_last_days(months), firsts)
    return np.where(at_ends, 30, np.maximum.reduceat(days, firsts))


def format_time(time: object) -> str:
    """Format a time for a message, omitting a time of day of 00:00."""
    return re.sub(r" 00:00:00\S*$", "", str(time))


def find_calendar(times: pd.Index, series: np.ndarray, freq: str | None) -> Calendar:
    """Find the most likely calendar for rows sorted by series and time. The caller checks that they fit it."""
    if isinstance(times, pd.PeriodIndex):
        # A period knows its length, but only the rows show days off.
        unit = (times[:1].repeat(8) + np.arange(8)).to_timestamp()
        starts = find_calendar(unit, np.zeros(8, dtype=np.int64), freq)
        if freq is None and starts == ClockCalendar(DAY, wall=True):
            starts = _find_business_days(times.unique().to_timestamp()) or starts
        return PeriodCalendar(starts)
    if not isinstance(times, pd.DatetimeIndex):
        gaps = compute_step_gaps(times.to_numpy(np.int64), series)
        return find_fiscal_periods(times) or IntegerCalendar(_estimate_stride(gaps) if gaps.any() else 1)
    candidates = _list_candidates(times, series) if freq is None else [calendar_from_freq(freq)]
    if isinstance(clock := candidates[0], ClockCalendar) and not clock.wall and times.tz is not None:
        candidates.append(ClockCalendar(clock.stride, wall=True))  # six-hourly readings stay at 06:00 in summer
    if (match := next((calendar for calendar in candidates if fits_calendar(calendar, times, series)), None)) or freq:
        return match or candidates[0]
    return _find_special_calendar(times, series) or candidates[0]


def remove_closed_steps(calendar: Calendar, open_times: pd.Index) -> Calendar:
    """Remove the weekdays and the times of day at which no series ever has a value."""
    if isinstance(calendar, ClockCalendar) and isinstance(open_times, pd.DatetimeIndex) and len(open_times) > 2:
        if calendar.stride == DAY:
            return _find_business_days(open_times) or calendar
        if calendar.stride < DAY:
            return _find_business_hours(open_times, calendar.stride) or calendar
    return calendar


def find_regular_calendar(times: pd.Index) -> Calendar | None:
    """Find the calendar of sorted, distinct times, if they occupy at least 90% of its steps."""
    if len(times) < 3:
        return None
    series = np.zeros(len(times), dtype=np.int64)
    calendar = remove_closed_steps(find_calendar(times, series, None), times)
    steps = calendar.to_steps(times, series)
    return (
        calendar if fits_calendar(calendar, times, series) and len(times) >= 0.9 * (steps[-1] - steps[0] + 1) else None
    )


def find_fiscal_periods(times: pd.Index) -> FiscalPeriodCalendar | None:
    if times.dtype.kind != "i" or not 190_000 < times.min() <= times.max() < 210_000:
        return None
    numbers = times.to_numpy() % 100
    return FiscalPeriodCalendar(max(int(numbers.max()), 12)) if 1 <= numbers.min() <= numbers.max() <= 13 else None


def fits_calendar(calendar: Calendar, times: pd.Index, series: np.ndarray) -> bool:
    return calendar.accepts(times) and is_on_grid(compute_step_gaps(calendar.to_steps(times, series), series)).all()


def compute_step_gaps(steps: np.ndarray, series: np.ndarray) -> np.ndarray:
    return np.diff(steps)[series[1:] == series[:-1]]


def is_on_grid(gaps: np.ndarray) -> np.ndarray:
    return np.abs(gaps - np.round(gaps)) < STEP_TOLERANCE


def _list_candidates(times: pd.DatetimeIndex, series: np.ndarray) -> list[Calendar]:
    wall = compute_step_gaps(to_microseconds(times, wall=True), series)
    if np.count_nonzero(wall) < 2:
        raise ValueError(
            "There are too few times to infer the frequency. Pass --freq D, W, MS or another (freq= in Python)."
        )
    stride = _estimate_stride(wall)
    if stride < DAY or stride % DAY:
        elapsed = _estimate_stride(compute_step_gaps(to_microseconds(times, wall=False), series))
        # In a short history, the single step over a clock change is not rare.
        local = [ClockCalendar(int(np.sort(wall)[len(wall) // 2]) or elapsed, wall=True)] if times.tz else []
        return [ClockCalendar(elapsed, wall=False), *local]
    candidates: list[Calendar] = [ClockCalendar(stride, wall=True)]
    if stride >= 28 * DAY:
        candidates.insert(0, MonthCalendar(round(stride / DAY / 30.4)))
    elif stride < WEEK and (business_days := _find_business_days(times.unique())):
        candidates.insert(0, business_days)
    return candidates


def _find_special_calendar(times: pd.DatetimeIndex, series: np.ndarray) -> Calendar | None:
    fiscal = _find_fiscal_weeks(times.unique())
    # For up to a year or so, the first Monday of each month can also step 4-4-5, which is the more common.
    if fiscal and not fiscal.long_periods and times.nunique() > 6:
        return fiscal
    longest = times[series == np.bincount(series).argmax()].unique()
    freq = pd.DatetimeIndex(longest, freq="infer").freqstr if len(longest) > 2 else None
    stride = _estimate_stride(compute_step_gaps(to_microseconds(times, wall=True), series))
    if freq is None and 13 * DAY <= stride <= 17 * DAY and len(set(times.day)) <= 5:
        freq = "SMS" if 1 in times.day else "SME"
    if freq and fits_calendar(calendar_from_freq(freq), longest, np.zeros(len(longest), dtype=np.int64)):
        return calendar_from_freq(freq)
    return _find_business_hours(times.unique(), stride) if stride < DAY else fiscal


def _estimate_stride(gaps: np.ndarray) -> int:
    """Take the shortest gap that is not rare, so that one stray row cannot set the frequency."""
    sizes, counts = np.unique(gaps[gaps > 0], return_counts=True)
    return int(sizes[counts >= 0.25 * counts.max()][0])


def _find_business_days(times: pd.DatetimeIndex) -> BusinessDayCalendar | None:
    counts = np.bincount(times.normalize().unique().day_of_week, minlength=7)
    mask = "".join("1" if count else "0" for count in counts)
    span = (times.max() - times.min()).days + 1
    if mask == BusinessDayCalendar().mask:
        return BusinessDayCalendar() if span > 5 else None
    return BusinessDayCalendar(mask) if "0" in mask and counts[counts > 0].min() >= 3 else None


def _find_business_hours(times: pd.DatetimeIndex, stride: int) -> BusinessHourCalendar | None:
    """Each weekday has its own hours once two weeks show them. Until then, all open days have the same."""
    microseconds = np.unique(to_microseconds(times, wall=True)) - FIRST_MONDAY
    days = pd.unique(microseconds // DAY)
    if stride < 60 * SECOND or len(days) < 2 or (microseconds % SECOND).any() or np.diff(microseconds).max() <= stride:
        return None
    weekdays = np.unique(days % 7)
    if weekdays.tolist() != [0, 1, 2, 3, 4] and days[-1] - days[0] < 12:
        weekend = np.isin(np.arange(days[0], days[-1]) % 7, [5, 6]).sum() > 1 and weekdays.max() < 5
        weekdays = np.arange(5 if weekend else 7)
    same_daily = (weekdays[:, None] * DAY + np.unique(microseconds % DAY)).ravel()
    for slots, cycle in ((np.unique(microseconds % WEEK), WEEK), (same_daily, DAY)):
        cycles = len(np.unique(microseconds // cycle))
        gaps = np.diff(slots, append=slots[0] + WEEK)
        if gaps.max() <= stride or len(set(gaps)) == 1 or (cycle == WEEK and days[-1] - days[0] < 12):
            continue
        calendar = BusinessHourCalendar(tuple((slots // SECOND).tolist()))
        steps = calendar.to_steps(times, days)
        absent_share = 1 - (len(microseconds) + 1) / (np.ptp(steps) + 3)
        counts = np.unique(microseconds % cycle, return_counts=True)[1]
        p_value = cycle / stride * absent_share**cycles
        if absent_share < 0.3 and counts.min() >= 0.4 * cycles and p_value < CLOSURE_SIGNIFICANCE:
            return calendar
    return None


def _find_fiscal_weeks(times: pd.DatetimeIndex) -> FiscalWeekCalendar | None:
    days = np.unique(to_microseconds(times, wall=True) // DAY)
    if len(days) < 5 or (np.diff(days) % 7).any():
        return None
    for weeks in _FISCAL_WEEKS:
        steps = np.round(np.diff(days) / 7 / np.mean(weeks) - 0.01).astype(np.int64)
        periods = np.append(0, np.cumsum(steps))
        extra = np.diff(days - FiscalWeekCalendar(int(days[0]), weeks).get_days(periods)) // 7
        # A 53rd week comes every five or six years.
        is_rare = np.isin(extra, (0, 1)).all() and (np.diff(days[1:][extra > 0]) > 4 * 364).all()
        if is_rare and steps.min() == 1 and (len(weeks) > 1 or len(days) * weeks[0] > 40):
            return FiscalWeekCalendar(int(days[0]), weeks, tuple(periods[1:][extra > 0].tolist()))
    return None
