"""Cell-level parsing: text, numbers, column names and series ids."""

import re
import shlex
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_complex_dtype, is_numeric_dtype
from pandas.api.types import is_number as is_scalar_number

type Names = list[Hashable]  # of columns
type Locator = Callable[[int], str]  # describes the cell at an index, for an error message

TARGET_NAME = "target_name"  # the id column that distinguishes several targets
MAX_MAGNITUDE = 1e100  # squares of larger values overflow
MAX_EXACT_ID = 1e15  # a spreadsheet keeps 15 digits
_MISSING_MARKERS = ["", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "nat"]
# Statistics offices print these for a value that is unknown or suppressed.
_MISSING_MARKERS += [".", "..", "...", "....", "\u2026", "\u00b7", "---", ":", ": c", ": z", ": u", "/", "*", "?", "x"]
_MISSING_MARKERS += ["\\n", "[x]", "[c]", "[z]", "n.a.", "n.a", "n.d.", "n/d", "nd", "k.a.", "np"]
_MISSING_MARKERS += ["(na)", "(d)", "(s)", "(x)", "**", "***", "unavailable", "unknown"]
_NUMBER_DECORATION = "[\\s'\u2019\u00a0\u2009\u202f$\u20ac\u00a3\u00a5\u20b9%]"
_STATUS_FLAG = r" [bepru]{1,3}$| ?\([epr]\)$"  # after a value that is estimated, provisional or revised
_FLOAT = r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|inf|infinity)"
_AMBIGUOUS_NUMBER = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
_TOTAL_WORDS = (
    "(?:grand |sub-?)?totals?|sum|all|overall|(?:zwischen|gesamt)?summe|(?:ins)?gesamt|(?:gesamt)?ergebnis|totale|"
    "(?:eind|sub)?totaal|totalt|total general|suma|summa|razem|celkem|toplam|yhteensa|итого|"
    "\u0432\u0441\u0435\u0433\u043e|[合总総小][计計]"
)


def to_text(cells: pd.Series) -> pd.Series:
    return cells.astype("string[pyarrow]").fillna("").str.strip()


def fold_case(text: str) -> str:
    """Remove case and accents."""
    if text.isascii():
        return text.lower()
    return "".join(char for char in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(char))


def fold_cells(cells: pd.Series) -> pd.Series:
    """Remove case, accents and repeated whitespace."""
    text = to_text(cells).str.lower()
    if text.str.contains(r"[^ -~]").any():
        text = text.str.normalize("NFKD").str.replace("[\u0300-\u036f]", "", regex=True)
    return text.str.replace(r"\s+", " ", regex=True)


def normalize_whitespace(text: str) -> str:
    """Remove the differences that are invisible: of whitespace, and of Unicode composition."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def get_patterns(cells: pd.Series) -> np.ndarray:
    """Reduce each cell to its runs of digits (9) and letters (a), in any script: "31 Jan 2024" becomes "9a9"."""
    letters = to_text(cells).str.replace(r"[\pL\pM]+", "a", regex=True)
    return letters.str.replace(r"\d+", "9", regex=True).str.replace(r"[^9a]", "", regex=True).to_numpy(object)


def sample_rows[T: (pd.Series, pd.DataFrame)](rows: T, count: int = 1000) -> T:
    """Take the first `count` rows and about as many more at even intervals, in order."""
    if len(rows) <= 2 * count:
        return rows
    return rows.iloc[np.append(np.arange(count), np.linspace(count, len(rows) - 1, count, dtype=np.int64))]


def stack_columns(frame: pd.DataFrame) -> pd.Series:
    """Concatenate the columns, so that a wide table costs one vectorized pass."""
    dtypes = set(frame.dtypes)
    is_numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes)
    is_text = all(isinstance(dtype, pd.StringDtype) for dtype in dtypes)
    cells = frame.to_numpy(np.float64 if is_numeric else object).ravel("F")
    return pd.Series(cells, np.tile(frame.index, frame.shape[1]), "string[pyarrow]" if is_text else cells.dtype)


def is_empty(cells: pd.Series) -> np.ndarray:
    if cells.dtype.kind != "O":
        return cells.isna().to_numpy()
    return (cells.astype("string[pyarrow]").str.strip() == "").to_numpy(bool, na_value=True)


def is_missing(cells: pd.Series) -> np.ndarray:
    """Flag the cells that are empty or hold a marker such as NA."""
    return to_text(cells).str.lower().isin(_MISSING_MARKERS).to_numpy(bool)


def is_total_label(labels: pd.Series, exact: bool = False) -> np.ndarray:
    """Flag the labels that contain a word for "total" or, if `exact`, consist of one."""
    pattern = rf"^\W*(?:{_TOTAL_WORDS})\W*$" if exact else rf"(?:^|[^a-z])(?:{_TOTAL_WORDS})(?:$|[^a-z])"
    if (flags := to_text(labels).str.contains(r"[^ -@]\D|[^ -~]").to_numpy(bool, copy=True)).any():  # has a word
        flags[flags] = fold_cells(labels[flags]).str.contains(pattern)
    return flags


def is_number(cells: pd.Series) -> np.ndarray:
    """Flag the cells that are numbers in any locale."""
    text = _strip_decoration(cells)
    is_date = text.str.contains(r"\d\.\d\d?\.\d")
    return (text.str.replace(r"[.,]", "", regex=True).str.fullmatch(_FLOAT) & ~is_date).to_numpy(bool)


def find_numeric_columns(frame: pd.DataFrame) -> Names:
    """Find the columns that hold numbers at least as often as other text. An empty column counts."""
    is_numeric = np.array([is_numeric_dtype(dtype) for dtype in frame.dtypes], dtype=bool)
    if not is_numeric.all():
        sample = sample_rows(frame, 150)
        sample = sample.iloc[:, ~is_numeric] if is_numeric.any() else sample
        cells = stack_columns(sample)
        votes = np.where(is_missing(cells), 0, np.where(is_number(cells), 1, -1))
        is_numeric[~is_numeric] = votes.reshape(sample.shape[::-1]).sum(axis=1) >= 0
    return list(frame.columns[is_numeric])


@dataclass(frozen=True)
class NumberFormat:
    """The `decimal` option, and the file's evidence about the decimal mark."""

    decimal: str | None = None
    delimiter: str | None = None
    has_dotted_dates: bool = False


def parse_numbers(cells: pd.Series, number_format: NumberFormat, locate: Locator) -> np.ndarray:
    """Parse to float64, with NaN for a missing value."""
    if is_numeric_dtype(cells) and not is_complex_dtype(cells):
        values = cells.to_numpy(np.float64, na_value=np.nan, copy=True)
    else:
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        distinct = distinct.to_series()
        values, is_text = np.full(len(distinct), np.nan), ~is_missing(distinct)
        if distinct.dtype == object:
            # A workbook's numeric cells have no decimal mark to infer.
            is_typed = is_text & np.fromiter(map(is_scalar_number, distinct), bool)
            values[is_typed], is_text = distinct[is_typed].astype(float), is_text & ~is_typed
        indices = np.flatnonzero(is_text)
        values[is_text] = _parse_number_text(
            distinct[is_text], number_format, lambda index: locate(int((codes == indices[index]).argmax()))
        )
        values = values[codes]
    if (invalid := np.flatnonzero(np.abs(values) > MAX_MAGNITUDE)).size:
        row = invalid[0]
        raise ValueError(f"{locate(row)}: {values[row]} is infinite or too large. Correct it or leave it empty.")
    return values


def parse_columns(frame: pd.DataFrame, numeric: Names, number_format: NumberFormat) -> pd.DataFrame:
    """Parse covariates: the `numeric` columns to float64, and the others to text or None."""

    def parse_column(name: Hashable, cells: pd.Series) -> pd.Series:
        if name not in numeric:
            return pd.Series(to_text(cells).replace("", None).to_numpy(object, na_value=None), dtype=object)
        return pd.Series(parse_numbers(cells, number_format, lambda row: f"Row {frame.index[row]}, column {name!r}"))

    return pd.DataFrame({name: parse_column(name, cells) for name, cells in frame.items()}, pd.RangeIndex(len(frame)))


def _strip_decoration(cells: pd.Series) -> pd.Series:
    """Remove currency signs and digit-group spaces, and write each kind of negative number with a minus sign."""
    text = to_text(cells).reset_index(drop=True)
    if (is_decorated := ~text.str.fullmatch(r"-?[0-9.,]*")).any():
        bare = text[is_decorated].str.replace(_STATUS_FLAG, "", regex=True)
        bare = bare.str.lower().str.replace(_NUMBER_DECORATION, "", regex=True).str.replace("\u2212", "-")
        if bare.str.contains("[\uff0c-\uff19]").any():
            bare = bare.str.normalize("NFKC")  # full-width digits
        text[is_decorated] = bare.str.replace(r"^\((.+)\)$|^([\d.,]+)-$", r"-\1\2", regex=True)
    return text


def _parse_number_text(cells: pd.Series, number_format: NumberFormat, locate: Locator) -> np.ndarray:
    text = _strip_decoration(cells)
    decimal = number_format.decimal or _infer_decimal_mark(text, number_format, locate)
    thousands = "," if decimal == "." else "."
    if (is_misgrouped := text.str.contains(thousands, regex=False)).any():
        # Indian grouping has pairs: 12,34,567.
        grouped = rf"[+-]?[1-9]\d{{0,2}}(?:[{thousands}]\d{{2,3}})*[{thousands}]\d{{3}}(?:[{decimal}]\d*)?"
        is_misgrouped &= ~text.str.fullmatch(grouped)
    text = text.str.replace(thousands, "", regex=False).str.replace(decimal, ".", regex=False)
    if (invalid := np.flatnonzero((is_misgrouped | ~text.str.fullmatch(_FLOAT)).to_numpy(bool))).size:
        row = invalid[0]
        hint = f" with {decimal!r} as the decimal mark" if is_misgrouped.iloc[row] else ""
        raise ValueError(f"{locate(row)}: {cells.iloc[row]!r} is not a number{hint}. Correct it or leave it empty.")
    return text.astype("float64[pyarrow]").to_numpy(np.float64)


def _infer_decimal_mark(text: pd.Series, number_format: NumberFormat, locate: Locator) -> str:
    if text.iloc[:1000].str.fullmatch(r"-?\d+\.(?:\d\d?|\d{4,})").sum() > 500:
        return "."  # the common case skips the slower passes
    is_ambiguous = text.str.fullmatch(_AMBIGUOUS_NUMBER)
    unambiguous = text[~is_ambiguous]
    point_count = unambiguous.str.fullmatch(r"[^.]*\.[^.,]*|[^.]*,\d+,\d{3}").sum()
    comma_count = unambiguous.str.fullmatch(r"[^,]*,[^.,]*|[^,]*\.\d+\.\d{3}").sum()
    if point_count or comma_count or not is_ambiguous.any():
        return "," if comma_count > point_count else "."
    delimiter = number_format.delimiter
    has_hundreds = unambiguous.str.fullmatch(r"[+-]?\d{3}").any()  # 880 beside 1.132
    is_european = delimiter in (";", "\t") or (delimiter != "," and (number_format.has_dotted_dates or has_hundreds))
    if not text.str.contains(",", regex=False).any() and not is_european:
        return "."
    if delimiter == "," and not is_ambiguous.all():
        return "."  # 987 beside 1,234
    row = int(is_ambiguous.to_numpy(bool).argmax())
    raise ValueError(
        f"{locate(row)}: {text.iloc[row]!r} could hold a decimal mark or a thousands separator. "
        "Name the decimal mark with --decimal , or --decimal . (decimal= in Python)."
    )


def normalize_name(name: Hashable) -> str:
    return re.sub(r"[\s-]+", "_", fold_case(str(name).strip()))


def is_unnamed(name: Hashable) -> bool:
    return re.fullmatch(r"|nan|None|Unnamed: \d+(?:_level_\d+)?|column \d+", str(name)) is not None


def match_columns(columns: Iterable[Hashable], names: Sequence[str]) -> Names:
    """Find the columns that have these names in any letter case, in the order of `names`."""
    columns = list(columns)
    by_name = {normalize_name(column): column for column in reversed(columns)}
    return [name if name in columns else by_name[name] for name in names if name in by_name]


def resolve_columns(frame: pd.DataFrame, names: Any, option: str) -> Names:
    """Find the columns that an option names. `names` is None, one name or a list."""
    columns: Names = []
    for name in names if isinstance(names, list | tuple) else [] if names is None else [names]:
        if not (matches := [name] if name in frame.columns else match_columns(frame, [normalize_name(name)])):
            raise ValueError(f"There is no column {name!r} for {option}. Choose one of {format_list(frame)}.")
        columns += matches
    return list(dict.fromkeys(columns))


def format_list(items: Iterable[Any], max_count: int = 12) -> str:
    items = list(items)
    remainder = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(map(repr, items[:max_count])) + remainder


def quote_option(columns: Iterable[Hashable]) -> str:
    """Format column names as the value of a command-line option."""
    return shlex.quote(",".join(map(str, columns)))


def factorize_rows(keys: pd.MultiIndex) -> tuple[np.ndarray, pd.MultiIndex]:
    """Like `factorize`, but without building a tuple for each row."""
    distinct = keys.unique()
    return distinct.get_indexer(keys), distinct


def format_series_names(ids: pd.DataFrame) -> list[str]:
    return ["/".join(map(str, row)) for row in zip(*(ids[name].tolist() for name in ids), strict=True)]


def factorize_series(ids: pd.DataFrame) -> np.ndarray:
    """Compute each row's series index. The order depends neither on the row order nor on the dtype of the ids."""
    series = np.zeros(len(ids), dtype=np.int64)
    for name in ids:
        codes, distinct = pd.factorize(ids[name], use_na_sentinel=False)
        is_rounded = np.array([isinstance(value, float) and abs(value) >= MAX_EXACT_ID for value in distinct])
        if is_rounded.any():
            raise ValueError(
                f"Row {ids.index[is_rounded[codes].argmax()]}: {name!r} is a number of more than 15 digits, and "
                "has lost its last ones, so series may have merged. Export the column again as text."
            )
        text = np.array([str(value) for value in distinct], dtype=object)
        keeps_order = name == TARGET_NAME and len(ids.columns) > 1
        ranks = np.arange(len(text)) if keeps_order else np.argsort(np.lexsort([text, pd.to_numeric(text, "coerce")]))
        series = pd.factorize(series * len(ranks) + ranks[codes], sort=True)[0]
    return series
