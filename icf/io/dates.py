"""Parsing times: dates in any locale, period codes such as 2024Q1, step numbers, and dates split over columns."""

import re
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache

import numpy as np
import pandas as pd
from babel.dates import get_month_names

from icf.io.cells import (
    Locator,
    fold_case,
    get_patterns,
    is_empty,
    is_total_label,
    is_unnamed,
    normalize_name,
    sample_rows,
    to_text,
)

# Common names of a column of times, in order of preference.
TIME_NAMES = ["timestamp", "ds", "date", "datetime", "date_time", "time", "period", "day", "week", "month", "quarter"]
TIME_NAMES += ["year", "time_period", "datum", "fecha"]

# fmt: off
LANGUAGES = [
    "en", "de", "de_AT", "fr", "es", "it", "pt", "nl", "sv", "da", "nb", "fi", "is", "pl", "cs", "sk", "hu", "ro", "hr",
    "sl", "sr_Latn", "sr", "bg", "ru", "uk", "el", "tr", "et", "lv", "lt", "ca", "id", "ms", "af", "he", "ar",
]
# fmt: on
_ENGLISH_MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
_WORD = r"[^\W\d_]+"
_FILLER_WORDS = {"de", "del", "d", "r", "\u0433", "g", "год", "года", "uhr"}  # as in "3 de marzo de 2024"

_DATE_HINT = r"\d{4}|\d\D+\d|\w\W+\d\d\W*$|^\w{2,3}\d\d$"  # "Mar-24" has it, and most ids do not
_UTC_OFFSET = r" ?(?:Z|UTC|[+-]\d\d:?\d\d|[+-]\d\d)$"
_SEPARATORS = r"[\s/.,'_年月日년월일-]+"
_ANNOTATIONS = r"(?i)^(?:w/[bce]|week (?:of|\w+ing)) | ?\[yr\d+\]$| \(?(?-i:[A-Z]{2,3}T)\)?$"
_INTERVAL = r"^([\d-]{10})/[\d-]{10}$|^(\d[\d./ :T-]{7,}\d) (?:-|\x{2013}|to|bis) \d[\d./ :T-]{4,}(?: \(.*\))?$"
_CLOCK_FORMATS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"]
_DAY_FIRST_FORMATS, _MONTH_FIRST_FORMATS = ["%d %m %Y", "%d %m %y"], ["%m %d %Y", "%m %d %y"]
_UNAMBIGUOUS_FORMATS = ["%Y %m %d", "%d %b %Y", "%b %d %Y", "%d %b %y", "%Y %b %d"]
_MONTH_FORMATS = ["%Y %m", "%m %Y", "%b %Y", "%Y %b", "%b %y"]
_YEAR_SUFFIX = " ?(?:[年년]|год|\u0433[.]?)"

# A step number and its optional prefix: d_1, Week 2, X2010.
STEP = r"(?i)^(?:(?:.*[ _])?(?:d|day|t|time|step|w|wk|kw|week|m|month|p|period|h|hour|year|fy|x|y|f|v)[ _.-]?)?(\d+)$"
QUARTER_NAME = "quart|qtr|trim|kwart|kvart|кварт|季度"
_WEEK_NAME = r"week|woche|semaine|semana|settimana|ww|(?:^|[^a-z])(?:kw|cw|wk)(?:$|[^a-z])"
_UNIT_BY_LETTER = {"Q": "quarter", "QTR": "quarter", "T": "quarter", "M": "month", "H": "half", "S": "half"}
_UNIT_BY_LETTER |= {"P": "period", **dict.fromkeys(["W", "WK", "KW", "CW", "WEEK"], "week")}
_UNITS_PER_YEAR = {"half": 2, "quarter": 4, "month": 12, "period": 13, "week": 53}
_YEAR, _FULL_YEAR = r"(?:FY ?)?(?P<year>\d{4}|\d\d)", r"(?P<year>(?:19|20)\d\d)"
_LETTER, _NUMBER = rf"(?P<letter>{'|'.join(_UNIT_BY_LETTER)})", r"(?P<number>0?\d\d?)"
_LETTER_CODES = [
    rf"{_YEAR}[ /_.-]*{_LETTER} ?{_NUMBER}",
    rf"{_LETTER} ?{_NUMBER}[ /_.,'-]+{_YEAR}",
    rf"(?P<letter>Q)(?P<number>\d){_YEAR}",
    rf"(?P<number>\d)\.? ?(?P<letter>[QH])[ /'-]?{_YEAR}",
]
_DIGIT_CODES = [rf"{_FULL_YEAR}(?P<number>0?\d\d)", rf"{_FULL_YEAR}[ /_-]{_NUMBER}", rf"{_NUMBER}[ /_.-]?{_FULL_YEAR}"]

type ColumnLocator = Callable[[int, Hashable], str]

# For each part: its common column names, the prefixes of its values, and its maximum value.
_PARTS = {
    "weekday": ("week_?day|dow|day_?of_?week|wochentag", "", 7),
    "year": ("year|yr|yyyy|fy|jahr|annee|ano|anno|jaar|rok|год|年[份度]?", "fy", 2200),
    "half": ("half|half_year|semester|halbjahr", "h", 2),
    "quarter": ("quarter|qtr|quartal|trimestre|kwartaal|квартал|季度", "q", 4),
    "month": ("month|mon?|mn?th|monat|mois|mes|mese|maand|miesiac|месяц|月份?", "m|month", 12),
    "period": ("period|periode|periodo", "p|period", 13),
    "week": ("week|wk|kw|cw|woche|kalenderwoche|semaine|semana|settimana|week_?of_?year", "w|wk|kw|cw|week", 53),
    "day": ("day|tag|jour|dia|giorno|dag|day_?of_?(?:month|year)|doy|dy|день|日", "day", 366),
    "hour": ("hour|hr|time|stunde|zeit|uhrzeit|heure|hora|ora|uur|(?:hour|time)_?of_?day|hour_?ending", "h", 24),
    "minute": ("minute", "", 59),
}
_ANY_PART = "|".join(f"(?P<{part}>{names})" for part, (names, _, _) in _PARTS.items())
_NAME_PREFIX = "fiscal|financial|fin|iso|calendar|cal|order|invoice|posting|report|reporting|ship|(?:\\w+_)?date"
_PART_NAME = re.compile(rf"(?:(?:{_NAME_PREFIX})_?)?(?:{_ANY_PART})(?:_?(?:no|nr|num|number|name|id))?")
CLOCK = r"(?i)^(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([ap]m)?(?: ?- ?\d\d?:\d\d)?$"
_WEEKDAYS = {name: number for number, name in enumerate(["mon", "tue", "wed", "thu", "fri", "sat", "sun"], 1)}
_YEAR_DIVISIONS = ["week", "month", "period", "quarter", "half"]  # from fine to coarse
_PART_BY_COUNT = {2: "half", 4: "quarter", 12: "month", 13: "period", 52: "week", 53: "week"}
_PART_PATTERNS = {
    "quarter": r"(?i)q[1-4]",
    "week": r"(?i)k?w\d\d",
    "weekday": rf"(?i)({'|'.join(_WEEKDAYS)})(\w*day)?",
}


def parse_times(cells: pd.Series, day_first: bool | None, locate: Locator) -> pd.Index:
    """Parse to integers, timestamps or periods."""
    codes, distinct = cells.array.factorize()
    distinct = pd.Index(distinct, dtype=cells.dtype)
    if (is_blank := np.append(is_empty(distinct.to_series()), True)[codes]).any():
        raise ValueError(f"{locate(int(is_blank.argmax()))}: the time is empty. Fill it in or remove the row.")
    if isinstance(distinct, pd.CategoricalIndex):
        distinct = distinct.astype(distinct.categories.dtype)
    if distinct.dtype == object and len({(type(time), getattr(time, "tzinfo", None)) for time in distinct}) == 1:
        distinct = pd.Index(list(distinct))
    if isinstance(distinct.dtype, pd.ArrowDtype) and distinct.dtype.kind == "M":
        distinct = pd.DatetimeIndex(list(distinct))
    if not isinstance(distinct, pd.DatetimeIndex | pd.PeriodIndex):
        text, name = to_text(pd.Series(distinct, dtype=distinct.dtype)), str(cells.name).lower()
        if (serials := _parse_serials(text, name)) is not None:
            return _round_drift(serials)[codes]
        if distinct.dtype.kind == "f" and (np.abs(np.round(distinct.to_numpy(float), 1) - distinct) > 1e-3).any():
            text = to_text(pd.Series(distinct.map("{:.2f}".format)))  # 2024.10 has become 2024.1
        distinct = _parse_text(text, name, day_first, lambda index: locate(int((codes == index).argmax())))
    return _round_drift(distinct)[codes]


def try_parse_times(cells: pd.Series) -> pd.Index | None:
    """Parse with either order of day and month. Return None if the cells are not times."""
    if len(cells) and to_text(cells).str.contains(r"\d").all():
        for day_first in (True, False):
            with suppress(ValueError):
                return parse_times(cells, day_first, str)
    return None


def is_date_column(cells: pd.Series) -> bool:
    """Test a sample. Plain integers count only as years, since any column might hold them."""
    sample = cells.iloc[:1000].dropna().drop_duplicates().iloc[:24]
    if not all(re.search(_DATE_HINT, str(cell)) for cell in sample):
        return False
    times = None if sample.dtype.kind == "f" and (sample % 1 > 0).any() else try_parse_times(sample)
    return times is not None and (times.dtype.kind != "i" or bool(((times >= 1800) & (times <= 2100)).all()))


def rank_resolutions(labels: pd.Series) -> np.ndarray:
    """Rank time labels: 0 for months or finer, 1 for quarters, 2 for years or steps, and 3 for other text."""
    text = normalize_quarters(to_text(labels))
    is_candidate = (text.str.contains(r"\d") & ~labels.map(is_unnamed)).to_numpy(bool) & ~is_total_label(text)
    patterns = pd.Series(np.where(text.str.contains(r"(?i)q\d|\dq"), "quarter", get_patterns(text)))
    ranks = np.full(len(labels), 3)
    for pattern in patterns[is_candidate].value_counts().index[:20]:
        group = labels[is_member := is_candidate & (patterns == pattern).to_numpy()]
        # One invalid label must not disqualify its group: it gets an error later.
        samples = (try_parse_times(sample) for sample in (group.iloc[:24], group.iloc[:1], group.iloc[-1:]))
        if (times := next((times for times in samples if times is not None), None)) is not None:
            is_quarterly = isinstance(times, pd.PeriodIndex) and times.freqstr.startswith("Q")
            ranks[is_member] = 2 if times.dtype.kind == "i" else int(is_quarterly)
    return ranks


def _parse_serials(text: pd.Series, name: str) -> pd.DatetimeIndex | None:
    """Parse a spreadsheet's day numbers, if the column name or their spacing distinguishes them from steps."""
    if not text.str.fullmatch(r"[2-7]\d{4}(?:[.,]\d+)?").all() or re.search(r"step|idx|index|^t$", name):
        return None
    days = text.str.replace(",", ".").astype(float).to_numpy()
    times = pd.to_datetime(days, unit="D", origin="1899-12-30").round("s").as_unit("us")
    gaps = np.diff(np.sort(days)).round(6)
    is_monthly = len(days) > 3 and not (days % 1).any() and (times.is_month_start.all() or times.is_month_end.all())
    is_regular = len(days) > 2 and np.isin(gaps, (1, 3, 7, 14, 28)).mean() + (gaps < 1).mean() > 0.8
    is_recent = times.min().year >= 1990 and times.max().year < 2040
    return times if is_monthly or (is_regular and is_recent) or re.search("date|datum|fecha", name) else None


def _round_drift(times: pd.Index) -> pd.Index:
    """Round to whole minutes the times that a formula such as =A2+1/24 has left milliseconds away from them."""
    if not isinstance(times, pd.DatetimeIndex) or times.tz is not None or times.microsecond.nunique() < 2:
        return times
    rounded = times.round("s")
    return rounded if rounded.nunique() > 2 and not rounded.second.any() else times


def _parse_text(text: pd.Series, name: str, day_first: bool | None, locate: Locator) -> pd.Index:
    if text.str.fullmatch(r"\d{4}-\d\d-\d\d(?:[ T](?:[01]\d|2[0-3]):[\d:.+Z-]+)?").all():
        return _parse_iso(text, locate)
    text = text.str.replace("[\\s\u00a0\u202f]+", " ", regex=True).str.replace(_ANNOTATIONS, "", regex=True)
    text = normalize_quarters(text.str.replace(_INTERVAL, r"\1\2", regex=True))
    if (is_midnight := text.str.contains(r"[ T]24:00").to_numpy(bool)).any():
        times = _parse_text(text.str.replace(" 24:", " 00:").str.replace("T24:", "T00:"), name, day_first, locate)
        return times + pd.to_timedelta(is_midnight.astype(int), unit="D")
    if text.str.fullmatch(r"-?\d{1,18}(?:\.0*)?").all():
        text = text.str.replace(r"\.0*$", "", regex=True)
        if (times := _parse_digits(text, name, day_first, locate)) is not None:
            return times
    if (times := _parse_codes(text, name, locate)) is not None:
        return times
    if text.str.match(r"\d{4}-\d\d-\d\d").all():
        return _parse_iso(text, locate)
    return _parse_localized(text, day_first, locate)


def _parse_digits(text: pd.Series, name: str, day_first: bool | None, locate: Locator) -> pd.Index | None:
    """Parse dates that have no separators."""
    for digit_count, form in ((7, "%j"), (8, "%m%d"), (10, "%m%d%H"), (12, "%m%d%H%M"), (14, "%m%d%H%M%S")):
        if text.str.fullmatch(rf"(?:19|20)\d{{{digit_count - 2}}}").all():
            # ERP systems write a year's periods as 2022001 to 2022012, and its weeks likewise.
            limit = 53 if text.str[:4].nunique() > 1 or re.search(_WEEK_NAME, name) else 13
            if form == "%j" and int(text.str[4:].max()) <= limit and not re.search("day|doy|julian", name):
                return None
            if (times := _apply_formats(text, ["%Y" + form])).notna().all():
                return pd.DatetimeIndex(times)
    year_last = r"^(0[1-9]|[1-3]\d)([0-3]\d)((?:19|20)\d\d)$"
    if (padded := text.str.zfill(8)).str.match(year_last).all() and text.str.len().min() > 6:
        return _parse_localized(padded.str.replace(year_last, r"\1/\2/\3", regex=True), day_first, locate)
    return None


def _parse_iso(text: pd.Series, locate: Locator) -> pd.Index:
    has_offset = text.str.contains(":") & text.str.contains(_UTC_OFFSET)
    local_text = text.mask(has_offset, text[has_offset].str.replace(_UTC_OFFSET, "", regex=True))
    local_times = _require_dates(pd.to_datetime(local_text, format="ISO8601", errors="coerce"), text, locate)
    if not has_offset.any():
        return local_times
    if not has_offset.all():
        row = int(has_offset.argmin())
        raise ValueError(f"{locate(row)}: {text.iloc[row]!r} has no UTC offset, but other times do. Add it.")
    text = text.str.replace(r" ?UTC$", "Z", regex=True)
    instants = _require_dates(pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce"), text, locate)
    # Offsets do not identify a zone, so the latest one applies. Data that follows the local clock stays on it.
    zone = pd.Timestamp(text.iloc[instants.argmax()]).tz
    follows_local_clock = (
        local_times.is_unique
        and (local_times - local_times.normalize()).nunique() < (instants - instants.normalize()).nunique()
    )
    return local_times.tz_localize(zone) if follows_local_clock else instants.tz_convert(zone)


def _parse_localized(text: pd.Series, day_first: bool | None, locate: Locator) -> pd.Index:
    # Remove weekday names and ordinal suffixes, and separate the tokens by single spaces.
    tokens = text.str.replace(r"(?i)^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ", "", regex=True)
    tokens = tokens.str.replace(r"(\d)(?:st|nd|rd|th|er)\b", r"\1", regex=True)
    tokens = _translate_months(tokens.str.replace(_SEPARATORS, " ", regex=True).str.strip(), locate)
    if (months := _apply_formats(tokens, _MONTH_FORMATS)).notna().all():
        return pd.DatetimeIndex(months).to_period("M")
    if (unambiguous := _apply_formats(tokens, _UNAMBIGUOUS_FORMATS, _CLOCK_FORMATS)).notna().all():
        return pd.DatetimeIndex(unambiguous)
    if tokens.str.fullmatch(rf"(?:\d\d? )?(?:{'|'.join(_ENGLISH_MONTHS)})(?: \d\d?)?").all():
        raise ValueError(
            f"{locate(0)}: {text.iloc[0]!r} is not a date, because the year is missing. "
            "Add it to each date, or add a column 'year'."
        )
    if day_first is None and text[unambiguous.isna()].str.match(r"\d\d?\.\d\d?\.").all():
        day_first = True  # no locale with dots puts the month first
    orders = {
        True: [_DAY_FIRST_FORMATS],
        False: [_MONTH_FIRST_FORMATS],
        None: [_DAY_FIRST_FORMATS, _MONTH_FIRST_FORMATS],
    }
    candidates = [unambiguous.fillna(_apply_formats(tokens, order, _CLOCK_FORMATS)) for order in orders[day_first]]
    candidates.sort(key=lambda times: times.isna().sum())
    if len(candidates) == 2 and candidates[1].notna().all() and not candidates[0].equals(candidates[1]):
        row = int((candidates[0] != candidates[1]).argmax())
        if len(candidates := list(filter(_is_evenly_spaced, candidates))) != 1:
            raise ValueError(
                f"{locate(row)}: in {text.iloc[row]!r}, the order of day and month is ambiguous. "
                "Pass --day-first or --month-first (day_first= in Python)."
            )
    _require_dates(candidates[0].fillna(months), text, locate)  # first report a cell that fits no format at all
    return _require_dates(candidates[0], text, locate)


def _apply_formats(text: pd.Series, date_formats: list[str], clock_formats: list[str] | None = None) -> pd.Series:
    """Parse each cell with the first format that fits it, or to NaT."""
    times = pd.Series(pd.NaT, index=text.index, dtype="M8[us]")
    space_counts = text.str.count(" ").to_numpy(np.int64)
    for form in (date + clock.replace(".", " ") for date in date_formats for clock in clock_formats or [""]):
        if (is_pending := np.isnat(times.to_numpy()) & (space_counts == form.count(" "))).any():
            parsed = pd.to_datetime(text[is_pending].astype(object), format=form, errors="coerce")
            times[is_pending] = parsed.where(parsed.dt.year >= 1000).astype("M8[us]")
    return times


def _is_evenly_spaced(times: pd.Series) -> bool:
    ordered = pd.DatetimeIndex(times).unique().sort_values()
    month_gaps = np.diff(ordered.year * 12 + ordered.month)
    return len(set(np.diff(ordered))) == 1 or (len(set(month_gaps)) == 1 and len(set(ordered.day)) == 1)


def _require_dates(times: pd.Series, text: pd.Series, locate: Locator) -> pd.DatetimeIndex:
    if times.isna().any():
        row = int(times.isna().argmax())
        raise ValueError(f"{locate(row)}: {text.iloc[row]!r} is not a date like the others. Write dates as 2024-01-31.")
    return pd.DatetimeIndex(times)


def parse_month_names(words: list[str], locate: Locator) -> list[int] | None:
    """Use the language that knows most of the words, with 0 for the rest. Return None unless it knows over half."""
    keys = [fold_case(word).rstrip(".") for word in words]
    if not keys or len(set(keys)) > 40:
        return None
    if all(key in _load_month_names("en") for key in keys):
        return [_load_month_names("en")[key] for key in keys]
    candidates = [[_load_month_names(language).get(key, 0) for key in keys] for language in LANGUAGES]
    best = min(candidates, key=lambda months: months.count(0))
    if 2 * best.count(0) >= len(best):
        return None
    if any(0 not in months and months != best for months in candidates):
        raise ValueError(f"{locate(0)}: {words[0]!r} is another month in another language. Write dates as 2024-01-31.")
    return best


def _translate_months(dates: pd.Series, locate: Locator) -> pd.Series:
    """Replace month names, all of one language, with English abbreviations."""
    all_words = set(re.findall(_WORD, " ".join(dates)))
    words = sorted(word for word in all_words if word.lower() not in _FILLER_WORDS | {"am", "pm"})
    # Other languages are slow to load, and "Set 12" is more often an id than a date.
    is_english = all(fold_case(word) in _load_month_names("en") for word in words)
    is_plausible = is_english or len(words) > 1 or dates.str.contains(r"\b(?:19|20)\d\d\b|\d \D+ \d").all()
    if not is_plausible or (months := parse_month_names(words, locate)) is None:
        return dates
    english = {word: "" for word in all_words if word.lower() in _FILLER_WORDS}
    english |= {word: _ENGLISH_MONTHS[month - 1] for word, month in zip(words, months, strict=True) if month}
    translated = [re.sub(_WORD, lambda word: f" {english.get(word[0], word[0])} ", date) for date in dates]
    return pd.Series([" ".join(date.split()) for date in translated], dates.index, dtype=dates.dtype)


@cache
def _load_month_names(language: str) -> dict[str, int]:
    months = {"mrz": 3} if language.startswith("de") else {}  # Excel's abbreviation
    prefixes: dict[str, set[int]] = {}
    for width in ("wide", "abbreviated"):
        for context in ("format", "stand-alone"):
            for month, name in get_month_names(width, context, language).items():
                word = max(re.findall(_WORD, fold_case(name)), key=len, default="")
                months[word] = month
                for length in range(3, len(word)):
                    prefixes.setdefault(word[:length], set()).add(month)
    # Programs abbreviate in different ways, so any unambiguous prefix is accepted.
    return {prefix: min(matches) for prefix, matches in prefixes.items() if len(matches) == 1} | months


def normalize_quarters(text: pd.Series) -> pd.Series:
    """Rewrite "1. Quartal", "1st quarter" or "Qtr 1" as "Q1", in any language of `QUARTER_NAME`."""
    if text.str.contains(f"(?i){QUARTER_NAME}").any():
        word = rf"(?:{QUARTER_NAME})\pL*\.?"
        for quarter, number in ((4, "4|iv|四"), (3, "3|iii|三"), (2, "2|ii|二"), (1, "1|i|一")):
            pattern = rf"(?i)(?:年?第|\b)(?:{number})(?:\.|\pL\pL?)? ?{word}|{word} ?(?:{number})\b"
            text = text.str.replace(pattern, f" Q{quarter}", regex=True).str.replace("  ", " ").str.strip()
    return text


def expand_years(years: np.ndarray) -> np.ndarray:
    return np.where(years < 100, years + np.where(years < 69, 2000, 1900), years)


def build_periods(years: np.ndarray, unit: str, numbers: np.ndarray, locate: Locator) -> pd.Index:
    """Weeks become their Mondays, halves their first days, and fiscal periods integers such as 202413."""
    is_invalid = (numbers < 1) | (numbers > _UNITS_PER_YEAR[unit])
    if unit == "week":
        # ISO week 1 contains 4 January, and a week belongs to the year of its Thursday.
        three_days = np.timedelta64(3, "D")
        january_fourth = (years - 1970).astype("M8[Y]").astype("M8[D]") + three_days
        mondays = np.busday_offset(january_fourth, numbers - 1, "backward", "Mon")
        is_invalid |= (mondays + three_days).astype("M8[Y]").astype(np.int64) + 1970 != years
    if is_invalid.any():
        row = int(is_invalid.argmax())
        raise ValueError(
            f"{locate(row)}: {years[row]} has no {'ISO week' if unit == 'week' else unit} {numbers[row]}. "
            "Write each period's first day instead, as 2024-01-31."
        )
    if unit == "period":
        return pd.Index(100 * years + numbers)
    if unit == "week":
        return pd.DatetimeIndex(mondays.astype("M8[us]"))
    ordinals = (years - 1970) * _UNITS_PER_YEAR[unit] + numbers - 1
    if unit == "half":
        return pd.DatetimeIndex((6 * ordinals).astype("M8[M]").astype("M8[us]"))
    return pd.PeriodIndex.from_ordinals(ordinals, freq="M" if unit == "month" else "Q")


def _parse_codes(text: pd.Series, name: str, locate: Locator) -> pd.Index | None:
    """Parse period codes or step numbers. Return None for other text."""
    if (codes := _extract_codes(text, _LETTER_CODES)) is not None:
        units = codes["letter"].map(_UNIT_BY_LETTER).unique()
        if len(units) == 1:
            return build_periods(codes["year"].to_numpy(), units[0], codes["number"].to_numpy(), locate)
    codes = _extract_codes(text, [r"(?:FY ?)?(?P<year>\d{4})[/-](?:19|20)?(?P<number>\d\d)"])
    if codes is not None and len(codes) > 1 and ((codes["year"] + 1) % 100 == codes["number"]).all():
        return pd.Index(codes["year"].to_numpy())  # 2023/24
    if (codes := _extract_codes(text, _DIGIT_CODES)) is not None and (unit := _infer_unit(codes, name)):
        return build_periods(codes["year"].to_numpy(), unit, codes["number"].to_numpy(), locate)
    codes = _extract_codes(text, [rf"{_FULL_YEAR}\.?(?P<number>[1-4])"])
    if codes is not None and (re.search(QUARTER_NAME, name) or (codes.nunique() >= [2, 4]).all()):
        return build_periods(codes["year"].to_numpy(), "quarter", codes["number"].to_numpy(), locate)
    if text.str.fullmatch(r"-?\d{1,18}").all():
        return _parse_steps(text.astype(np.int64).to_numpy(), locate)
    if text.str.match(STEP).all() and text.str.replace(r"\d+$", "", regex=True).nunique() == 1:
        return _parse_codes(text.str.extract(STEP)[0].str[:18], name, locate)
    if text.str.fullmatch(rf"(?:19|20)\d\d{_YEAR_SUFFIX}").all():
        return pd.Index(text.str[:4].astype(np.int64).to_numpy())
    return None


def _extract_codes(text: pd.Series, patterns: list[str]) -> pd.DataFrame | None:
    """Extract `year`, `number` and any `letter` with the first pattern that matches every cell."""
    for pattern in patterns:
        if re.fullmatch(pattern, text.iloc[0].upper()):
            codes = text.str.upper().str.extract(f"^{pattern}$")
            if codes.notna().all(axis=None):
                codes = codes.astype({"year": np.int64, "number": np.int64})
                return codes.assign(year=expand_years(codes["year"].to_numpy()))
    return None


def _infer_unit(codes: pd.DataFrame, name: str) -> str | None:
    """Infer the unit of codes that have no letter, from the column name or the largest number."""
    numbers, has_several_years = codes["number"].to_numpy(), codes["year"].nunique() > 1
    is_constant = len(set(numbers)) == 1
    if re.search(_WEEK_NAME, name) and numbers.max() <= 53 and not is_constant:
        return "week"
    if numbers.min() < 1 or numbers.max() > 53 or (is_constant and len(numbers) > 1 and numbers[0] > 12):
        return None
    if numbers.max() <= 12:
        return "quarter" if re.search(QUARTER_NAME, name) else "month"
    if "month" in name:
        return "month"  # build_periods reports the invalid number
    if numbers.max() == 13 and (has_several_years or "period" in name):
        return "period"
    # A single number over 12 among months is a typo, not a week.
    return "week" if np.count_nonzero(numbers > 12) > 1 or not has_several_years else "month"


def _parse_steps(numbers: np.ndarray, locate: Locator) -> pd.Index:
    """Accept plain integers, unless they jump at each hundred as 2352, 2401 do."""
    ordered = np.sort(numbers)
    gaps, suffixes = np.diff(ordered), ordered % 100
    has_period_suffixes = len(gaps) > 2 and ordered[0] > 1000 and 1 <= suffixes.min() <= suffixes.max() <= 53
    if has_period_suffixes and np.median(gaps) < 8 < 47 < gaps.max():
        before, after = ordered[gaps.argmax() :][:2]
        raise ValueError(
            f"{locate(int((numbers == after).argmax()))}: {after} follows {before}, so these look like date codes. "
            "Write them with a four-digit year, as 2024-01-31, 2024-01 or 2024-W05."
        )
    return pd.Index(numbers)


def get_part_by_name(name: Hashable) -> str | None:
    return match.lastgroup if (match := _PART_NAME.fullmatch(normalize_name(name))) else None


def find_date_parts(frame: pd.DataFrame, all_are_parts: bool = False) -> dict[str, Hashable]:
    """Find the first column for each part of a date, by its name or else by its values."""
    parts: dict[str, Hashable] = {}
    for name in frame.columns:
        if (part := get_part_by_name(name)) and part not in parts and holds_part(part, frame[name], short_years=True):
            parts[part] = name
    first_cells = {name: str(frame[name].iloc[0]).strip() for name in frame.columns[: 12 * bool(len(frame))]}
    for name, cell in first_cells.items():
        if name not in parts.values():
            if "hour" not in parts and re.match(CLOCK, cell) and holds_part("hour", frame[name]):
                parts["hour"] = name
            if (
                "year" not in parts
                and re.match(r"\D*(?:19|20)\d\d(?:\.0|\D*)$", cell)
                and (all_are_parts or _counts_years(frame[name]))
            ):
                parts["year"] = name
    if "year" not in parts:
        return parts
    # Beside a year, the values are better evidence than a name such as "period".
    for name in first_cells:
        is_vague = get_part_by_name(name) in ("period", "hour") and parts.get("hour") != name
        if is_vague or name not in parts.values():
            counted = infer_part_from_count(frame[name]) if is_vague or all_are_parts else None
            # Twelve periods may be fiscal, and the first two or four of a single year may have any length.
            if parts.get("period") == name and (counted == "month" or frame[parts["year"]].nunique() < 2):
                counted = None
            if (part := _infer_part_from_labels(frame[name]) or counted) and part not in parts:
                parts = {other: column for other, column in parts.items() if column != name} | {part: name}
    if get_part_by_name(parts["year"]) is None and not {"month", "quarter"} & set(parts) and not all_are_parts:
        del parts["year"]  # on its own, it is an ordinary column of times
        return parts
    return parts if len(parts) > 1 or holds_part("year", frame[parts["year"]]) else {}


def holds_part(part: str, cells: pd.Series, short_years: bool = False) -> bool:
    if cells.dtype.kind == "M" or not len(text := _sample_labels(cells)):
        return False
    numbers = parse_part(part, text)
    if part == "year" and not short_years:
        numbers[~text.str.contains(r"(?i)\d{4}|fy").to_numpy(bool)] = np.nan
    return bool(np.isnan(numbers).mean() < 0.2)


def infer_part_from_count(cells: pd.Series) -> str | None:
    """Infer the part that a column holds from its having every number from 1 to 4, to 12 and so on."""
    numbers = np.unique(parse_part("week", _sample_labels(cells)))
    return _PART_BY_COUNT.get(len(numbers)) if np.array_equal(numbers, np.arange(len(numbers)) + 1) else None


def select_finest_parts(parts: dict[str, Hashable], frame: pd.DataFrame) -> list[Hashable]:
    """Select the year and the columns that refine it most. Coarser parts are redundant."""
    divisions = [part for part in _YEAR_DIVISIONS if part in parts]
    if "month" in parts and ("day" in parts or ("week" in parts and frame[parts["week"]].nunique() <= 6)):
        divisions = ["month"]  # weeks that stop at 5 or 6 count within the month
    days = {"week": ["weekday", "day"], "month": ["day"]}.get(divisions[0], []) if divisions else ["day"]
    day = [part for part in days if part in parts][:1]
    return [parts[part] for part in ["year", *divisions[:1], *day, *["hour", "minute"] * len(day)] if part in parts]


def parse_time_columns(cells: pd.DataFrame, day_first: bool | None, locate: ColumnLocator) -> pd.Index:
    """Parse the times of one column, of a date and a time of day, or of a year and finer parts."""
    if cells.shape[1] == 1:
        return parse_times(cells.iloc[:, 0], day_first, lambda row: locate(row, cells.columns[0]))
    parts = find_date_parts(cells, all_are_parts=True)
    date_columns = [name for name in cells if name not in parts.values()]
    numbers = {part: _parse_part_column(part, cells[name], locate) for part, name in parts.items()}
    seconds = 3600 * numbers.pop("hour", 0) + 60 * numbers.pop("minute", 0)
    days = numbers.pop("weekday", numbers.pop("day", None))
    divisions = numbers.keys() - {"year"}
    is_complete = len(divisions) == 1 if days is None else divisions in (set(), {"month"}, {"week"})
    if len(date_columns) == 1 and not numbers and days is None:
        times = parse_time_columns(cells[date_columns], day_first, locate)
    elif not date_columns and "year" in numbers and is_complete:
        times = _combine_parts(numbers, days, lambda row: locate(row, parts["year"]))
    else:
        raise ValueError(f"The columns {list(cells)} do not form a date. Add one column of dates, as 2024-01-31.")
    if not np.any(seconds):
        return times
    if not isinstance(times, pd.DatetimeIndex):
        raise ValueError(f"The columns {list(cells)} hold a time of day, but no day. Add a column of dates.")
    return times.normalize() + pd.to_timedelta(np.round(seconds), unit="s")


def parse_part(part: str, cells: pd.Series) -> np.ndarray:
    """Parse to numbers, with NaN for a cell that is not such a part. Hours may be fractional."""
    _, prefix, maximum = _PARTS[part]
    text = normalize_quarters(to_text(cells).str.normalize("NFKC"))
    suffix = {"year": rf"|[/-]\d\d|{_YEAR_SUFFIX}", "month": r"|[月월]|\W+[^\W\d]+"}.get(part, "")  # 2023/24, 03 - Mar
    numbers = _to_floats(text.str.extract(rf"(?i)^(?:{prefix})? ?([0-9]{{1,4}})(?:\.0*{suffix})?$")[0])
    is_word = ~text.str.contains(r"\d").to_numpy(bool)
    if part == "month" and is_word.any():
        numbers[is_word] = [month or np.nan for month in parse_month_names(text[is_word].tolist(), str) or [0]]
    if part == "weekday":
        numbers[is_word] = [_WEEKDAYS.get(word[:3].lower(), np.nan) for word in text[is_word]]
    if part == "hour":
        clock = text.str.extract(CLOCK, flags=re.ASCII)
        hours, minutes, seconds = (_to_floats(clock[index]) for index in range(3))
        meridiem = clock[3].fillna("").str.lower().to_numpy(str)
        hours = np.where(meridiem == "", hours, hours % 12 + 12 * (meridiem == "pm"))
        numbers = np.fmin(numbers, hours + minutes / 60 + np.nan_to_num(seconds) / 3600)
    if part == "year":
        numbers = np.where(expand_years(numbers) >= 1800, expand_years(numbers), np.nan)
    return np.where(numbers <= maximum, numbers, np.nan)


def check_calendar_years(years: np.ndarray, part: str, numbers: np.ndarray, locate: Locator) -> None:
    """Reject fiscal years: if 2023 starts in April, its January follows its December and is not 2023-01."""
    distinct = pd.DataFrame({"year": years, "number": numbers}).dropna().drop_duplicates()
    steps = distinct.groupby("year")["number"].diff().dropna()
    wraps = (steps.abs() == np.ptp(distinct["number"])) & (steps.abs() > 2) if len(steps) > 4 else steps < -np.inf
    if wraps.any() and set(steps[~wraps]) in ({1}, {-1}):
        raise ValueError(
            f"{locate(wraps.idxmax())}: the {part}s start again within one year, so it is not the calendar's. "
            "Write full dates, as 2024-01-31."
        )


def _combine_parts(numbers: dict[str, np.ndarray], days: np.ndarray | None, locate: Locator) -> pd.Index:
    years = numbers["year"].astype(np.int64)
    unit = next((part for part in numbers if part != "year"), "year")
    if unit == "year":
        periods = pd.PeriodIndex.from_ordinals(years - 1970, freq="Y")
    else:
        check_calendar_years(years, unit, numbers[unit], locate)
        periods = build_periods(years, unit, numbers[unit].astype(np.int64), locate)
    if days is None:
        return periods
    dates = (periods if unit == "week" else periods.to_timestamp()) + pd.to_timedelta(days - 1, unit="D")
    if (is_invalid := (days < 1) | (days > 7 if unit == "week" else dates.to_period(periods.freq) != periods)).any():
        row = int(is_invalid.argmax())
        raise ValueError(f"{locate(row)}: its {unit} has no day {days[row]:.0f}. Correct it or remove the row.")
    return dates


def _sample_labels(cells: pd.Series) -> pd.Series:
    text = to_text(sample_rows(cells).drop_duplicates())
    return text[(text != "") & ~is_total_label(text)]


def _counts_years(cells: pd.Series) -> bool:
    """Distinguish consecutive, repeated years from quantities near 2,000."""
    years = np.unique(parse_part("year", _sample_labels(cells)))
    return len(years) <= len(cells) / 2 and bool((np.diff(years) == 1).all())


def _infer_part_from_labels(cells: pd.Series) -> str | None:
    """Infer the part from values such as March, M03, Q1 or W09."""
    if cells.dtype.kind != "O" or to_text(cells.iloc[:3]).str.fullmatch(r"[\d.,/ -]+").any():
        return None
    if len(text := normalize_quarters(_sample_labels(cells))) < 3:
        return None
    if text.str.match(r"(?i)m\d\d$|\d\d?[月월]$|\D+$").all() and holds_part("month", text):
        return "month"
    return next((part for part, pattern in _PART_PATTERNS.items() if text.str.fullmatch(pattern).all()), None)


def _parse_part_column(part: str, cells: pd.Series, locate: ColumnLocator) -> np.ndarray:
    codes, distinct = pd.factorize(to_text(cells))
    is_filled = np.asarray(distinct != "", dtype=bool)
    numbers = np.full(len(distinct), np.nan)
    numbers[is_filled] = parse_part(part, pd.Series(distinct[is_filled]))
    if part == "year":  # a pivot table prints each year once
        codes = codes[np.maximum.accumulate(np.arange(len(codes)) * is_filled[codes])]
    if (is_invalid := np.isnan(numbers)[codes]).any():
        row = int(is_invalid.argmax())
        value = distinct[codes[row]]
        raise ValueError(f"{locate(row, cells.name)}: {value!r} is not a valid {part}. Correct it or remove the row.")
    return numbers[codes]


def _to_floats(digits: pd.Series) -> np.ndarray:
    return digits.astype("Float64").to_numpy(np.float64, na_value=np.nan, copy=True)
