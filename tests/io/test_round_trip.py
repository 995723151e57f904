"""Random panels in random layouts, calendars and locales are read back exactly, or rejected."""

import numpy as np
import pandas as pd
import pytest
from babel.dates import format_date
from babel.numbers import format_decimal, get_decimal_symbol

from icf.io.options import TableOptions
from icf.io.readers import read_file
from icf.io.table import read_table

LOCALES = ["en_US", "en_GB", "en_IN", "de_DE", "de_CH", "fr_FR", "es_ES", "it_IT", "pt_BR", "nl_NL", "pl_PL", "sv_SE"]
NAMES = [["Köln", "Zürich", "Århus", "São Paulo"], ["001", "1", "20", "3000"], ["SKU-1", "SKU-2", "Set 12", "May"]]


def sample_times(rng, count):
    start = pd.Timestamp("1995-01-01") + pd.Timedelta(days=int(rng.integers(11_000)))
    kind = rng.choice(["h", "shop", "D", "B", "W-MON", "2W", "MS", "ME", "QS", "YS", "445"])
    if kind == "shop":
        hours = pd.date_range(start, periods=24 * 60, freq="h")
        return kind, hours[(hours.hour >= 9) & (hours.hour < 15)][: count + 18]
    if kind == "445":
        return kind, start + pd.to_timedelta(7 * np.cumsum(np.resize(rng.permutation([4, 4, 5]), count)), "D")
    return kind, pd.date_range(start, periods=count, freq=kind)


def format_times(rng, kind, times, locale):
    """Return the columns that hold the times."""

    def localize(form):
        return [format_date(time, form, locale) for time in times]

    if kind in ("h", "shop"):
        clock = times.strftime("%H:%M")
        formats = [{"date": times.astype(str)}, {"date": localize("short"), "time": clock}]
        formats += [{"year": times.year, "month": times.month, "day": times.day, "hour": times.hour}]
    else:
        formats = [{"date": localize(form)} for form in ("yyyy-MM-dd", "yyyyMMdd", "short", "medium", "long")]
        formats += [{"year": times.year, "month": times.month, "day": times.day}]
    if kind == "MS":
        formats += [
            {"month": localize(form)} for form in ("LLL yyyy", "LLLL yyyy", "yyyyMM", "MMyyyy", "yyyy-MM", "MM/yyyy")
        ]
        formats += [{"year": times.year, "month": localize("LLLL")}]
    if kind == "W-MON":
        formats += [{"week": times.strftime(form)} for form in ("%G%V", "%G-W%V", "%G W%V")]
        formats += [{"year": times.strftime("%G"), "week": times.strftime("%V")}]
    if kind == "QS":
        formats += [{"quarter": localize("yyyy'Q'Q")}, {"quarter": localize("'Q'Q yyyy")}]
        formats += [{"year": times.year, "quarter": times.quarter}]
    return pd.DataFrame({name: list(cells) for name, cells in formats[rng.integers(len(formats))].items()})


def decorate_table(rng, frame, layout, delimiter):
    """Add extra columns, a preamble, further header rows and footnotes, none of which changes the panel."""
    extras = {
        "Status": rng.choice(["final", "estimated"], len(frame)),
        "Region name": "Nord",
        "exported": "2031-05-06 07:08:09",
        "备注": np.where(rng.random(len(frame)) < 0.1, "见附注", ""),
    }
    frame = frame.assign(**{name: cells for name, cells in extras.items() if rng.random() < 0.4})
    header, *body = frame.to_csv(sep=delimiter, index=False).splitlines()
    preambles = [
        ["数据库\uff1a示例"],
        [f"Account{delimiter}12345", f"Printed{delimiter}2031-05-06", ""],
        ["# a, b", "# c"],
    ]
    footers = [["注\uff1a数字均为虚构。"], ["", f"Rows{delimiter}", "© Amt 2031"], ["________", "Stand: 06.05.2031"]]
    has_units = layout != "transposed" and rng.random() < 0.5
    units = [delimiter.join("[kg]" if name in (*np.ravel(NAMES), "sales") else "" for name in frame)] * has_units
    if rng.random() < 0.3:
        body.insert(len(body) // 2, f"\nPage 2\n{header}")
    return "\n".join([*preambles[rng.integers(3)], header, *units, *body, *footers[rng.integers(3)]])


def write_random_file(rng, path, is_decorated):
    """Write a table. Return its series by name, and its times with the two that follow."""
    locale, (kind, times) = rng.choice(LOCALES), sample_times(rng, int(rng.integers(10, 34)))
    dates = format_times(rng, kind, times[:-2], locale)
    names = NAMES[rng.integers(len(NAMES))][: rng.integers(2, 5)]
    values = rng.gamma(8, 10 ** rng.uniform(0, 3), (len(dates), len(names))).round(rng.integers(0, 4))
    values[1:-1][rng.random((len(dates) - 2, len(names))) < 0.02] = np.nan
    values[: rng.integers(3), 0] = np.nan
    form, blank = rng.choice(["#,##0.###", "0.###"]), rng.choice(["", "NA", "..", "-"])
    wide = pd.DataFrame(values, columns=names)
    if rng.random() < 0.3:
        wide["Total"] = wide.sum(axis=1)
    wide = wide.map(lambda value: blank if np.isnan(value) else format_decimal(value, form, locale))
    layout = rng.choice(["long", "wide", "transposed"][: 2 + (dates.shape[1] == 1)])
    if layout == "transposed":
        frame = wide.set_axis(dates.iloc[:, 0]).T.rename_axis("item").reset_index()
    else:
        frame = pd.concat([dates, wide], axis=1)
        if layout == "long":
            frame = frame.melt(list(dates), var_name=rng.choice(["item", "Filiale", "name"]), value_name="sales")
        frame = frame.iloc[
            [np.arange(len(frame)), np.arange(len(frame))[::-1], rng.permutation(len(frame))][rng.integers(3)]
        ]
    delimiter = rng.choice([";" if get_decimal_symbol(locale) == "," else ",", "\t"])
    title = rng.choice(["", "Sales report\n\n"])
    text = decorate_table(rng, frame, layout, delimiter) if is_decorated else frame.to_csv(sep=delimiter, index=False)
    path.write_text(title + text, encoding="utf-8")
    return {name: values[np.isfinite(values[:, index]).argmax() :, index] for index, name in enumerate(names)}, times


def check_round_trip(seed, path, is_decorated):
    """Return whether the table was accepted. A misread table fails an assertion."""
    series, times = write_random_file(np.random.default_rng(seed), path, is_decorated)
    try:
        table = read_table(read_file(path), TableOptions())
    except ValueError:
        return False
    assert sorted(table.names) == sorted(series), seed
    for name, values in zip(table.names, table.panel, strict=True):
        np.testing.assert_allclose(values, series[name], rtol=1e-12, err_msg=f"seed {seed}")
    future = table.get_future_times(2)[:2]
    assert list(future.to_timestamp() if isinstance(future, pd.PeriodIndex) else future) == list(times[-2:]), seed
    return True


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("is_decorated", "count"), [(False, 60), (True, 30)])
def test_random_layouts_round_trip(tmp_path, is_decorated, count):
    assert np.mean([check_round_trip(seed, tmp_path / "table.csv", is_decorated) for seed in range(count)]) > 0.8
