"""The HTML report, in one shared browser."""

import os
import re
import shutil
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from helpers import make_long_frame, make_seasonal_series
from icf.reporting.report import check_report_size, select_backtest_rows, write_report

DRIVER_PATH, BROWSER_PATH = shutil.which("chromedriver"), shutil.which("chromium")
BROWSER_FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)
# Replacing the document removes its listeners and Plotly's style sheet, but keeps the global `Plotly`.
REPLACE_DOCUMENT = """
const [html, done] = arguments;
window.plotlyCss ??= [...document.styleSheets].slice(1).flatMap(sheet => [...sheet.cssRules])
  .map(rule => rule.cssText).join("");
history.replaceState(null, "", "#");
document.open();
document.addEventListener("DOMContentLoaded", () => done(scrollTo(0, 0)));
document.write(html.replace("</head>", `<style>${plotlyCss}</style></head>`));
document.close();
"""
BACKSPACE = "\ue003"  # in WebDriver


@pytest.fixture(scope="module")
def browser():
    if not (DRIVER_PATH and BROWSER_PATH):
        pytest.skip("needs chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = BROWSER_PATH
    for flag in BROWSER_FLAGS.split() + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER_PATH)) as driver:
        yield driver


def parse_number(text):
    return float(text.replace(",", "").removesuffix("%"))


class Page:
    def __init__(self, driver, path):
        self.driver, self.path, self.run_script = driver, path, driver.execute_script

    def open(self, results=None, width=1300, scheme="light", navigate=False):
        """Unless `navigate`, reuse the Plotly of the page before, which takes seconds to load."""
        if results:
            write_report(results, self.path)
        screen = {"width": width, "height": 1000, "deviceScaleFactor": 1, "mobile": width < 500}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        self.driver.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": width < 500})
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        if navigate or not self.run_script("return window.isReusable"):
            self.driver.get(self.path.as_uri())
            # Plotly detects a touch screen only on loading, and a theme listener survives its document.
            self.run_script("window.isReusable = arguments[0]", width > 500 and scheme == "light")
        else:
            html = re.sub(r'<script id="plotly">.*?</script>', "", self.path.read_text("utf-8"), count=1, flags=re.S)
            self.driver.execute_async_script(REPLACE_DOCUMENT, html)

    def set_fragment(self, fragment):
        with self.wait_for_hash_change():
            self.run_script("location.hash = arguments[0]", fragment)

    def __getitem__(self, selector):
        return self.driver.find_element("css selector", selector)

    def get_texts(self, selector):
        return self.run_script(
            "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)", selector
        )

    def click_link(self, text):
        self["#browse"].find_element("link text", text).click()

    def select_option(self, control, text):
        self[control].find_element("xpath", f"option[. = '{text}']").click()

    @contextmanager
    def wait_for_hash_change(self):
        """The hashchange event, which renders the page, fires after the driver's call has returned."""
        self.run_script(
            "window.redrawn = new Promise(done => addEventListener('hashchange', () => done(), {once: true}))"
        )
        yield
        self.run_script("return redrawn")

    def wait_until(self, condition):
        from selenium.webdriver.support.wait import WebDriverWait

        WebDriverWait(self.driver, timeout=30, poll_frequency=0.05).until(lambda _: condition())

    def get_box(self, selector):
        """Relative to the viewport."""
        return self.run_script("return document.querySelector(arguments[0]).getBoundingClientRect().toJSON()", selector)

    def get_table(self, selector):
        script = (
            "return [...document.querySelector(arguments[0]).rows].map(row => [...row.cells].map(c => c.innerText))"
        )
        header, *rows = self.run_script(script, selector)
        return pd.DataFrame(rows, columns=header)

    def get_curves(self):
        return self.run_script(
            "return Object.fromEntries(chart.data.filter(each => each.name).map(each => [each.name, each]))"
        )

    def get_selected_name(self):
        """Also assert that the list, the chart and the table show the same row."""
        [name], [total] = self.get_texts(".selected a"), self.get_texts(".selected td:nth-child(2)")
        assert self["#name"].text == name
        drawn = self.get_curves()["Forecast (mean)"]
        assert sum(drawn["y"]) == pytest.approx(parse_number(total), rel=1e-2)
        means = [parse_number(cell) for cell in self.get_texts("#steps td:nth-child(2)")]
        assert means == pytest.approx(drawn["y"], rel=1e-2)
        return name


@pytest.fixture
def page(browser, tmp_path):
    yield Page(browser, tmp_path / "report.html")
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_the_page_has_the_numbers_of_the_csv(icf, page, tmp_path):
    make_long_frame().to_csv(tmp_path / "in.csv", index=False)
    arguments = ["-H", 3, "--quantile-levels", "0.025,0.975", "--report", page.path]
    forecast = icf("forecast", tmp_path / "in.csv", *arguments).frame()
    page.open()
    assert f"totals {forecast['mean'].sum():,.0f}," in page[".headline"].text
    assert "%" in page["#trust"].text
    page.click_link("s4")
    assert page.get_texts("#columns th")[:5] == ["Date", "Mean", "Median", "2.5% quantile", "97.5% quantile"]
    date, *cells = page.get_texts("#steps tr:first-child td")
    expected = forecast.query("item_id == 's4'").iloc[0][["mean", "predictions", "0.025", "0.975"]]
    assert date == "Jan 2024"
    assert [float(cell) for cell in cells[:4]] == pytest.approx(expected.tolist(), abs=0.051)
    assert "95% band" in page["#legend"].text


def test_search_list_and_chart_agree_among_1000_series(build_results, page):
    markup_name = "</script><img src=x onerror=alert(1)> #&=%"
    names = [f"shop {index}" for index in range(998)] + [markup_name, "Café"]
    page.open(build_results(make_long_frame(make_seasonal_series(1000, 14), names=names), 3))
    assert (page["#count"].text, page.get_selected_name()) == ("1 to 20 of 1000", "All series")
    page["#list tr:last-child a"].click()
    first_page = page.get_selected_name()
    page["#next"].click()
    assert page["#count"].text == "21 to 40 of 1000"
    assert page.get_selected_name() != first_page

    for query, name in [("shop 77", "shop 77"), ("cafe", "Café"), ("<img", markup_name)]:
        page.run_script("search.value = ''")
        page["#search"].send_keys(query)
        assert page.get_selected_name() == name
    page["#list a"].click()
    fragment = page.run_script("return location.hash")
    page.set_fragment("item=")
    page.set_fragment(fragment)
    assert page.get_selected_name() == markup_name
    assert page.get_texts("img") == []
    page["#search"].send_keys("?")
    assert page["#count"].text == "No match"
    assert not page["#chart"].is_displayed()


def test_the_url_restores_a_drill_down(build_results, shops, page):
    page.open(build_results(**shops, growth=np.array([1.1] * 6 + [0.5, 1.1]), paths=True))
    assert page.get_texts("#list a") == ["All series", "South", "North"]
    page.click_link("North")
    page.click_link("North/N2")
    assert page.get_texts("#list a") == ["North/N2", "N2/toaster", "N2/kettle"]
    page.click_link("N2/kettle")
    fragment = page.run_script("return location.hash")
    with page.wait_for_hash_change():
        page.driver.back()
    assert page.get_selected_name() == "North/N2"
    page.driver.get(f"{page.path.as_uri()}?reloaded{fragment}")
    assert (page.get_selected_name(), page.get_texts("#breadcrumbs a")) == ("N2/kettle", ["All series", "North", "N2"])

    page.click_link("All series")
    page.select_option("#level", "Product")
    page.click_link("kettle")
    assert page.get_texts("#list a") == ["kettle", "S1/kettle", "S2/kettle", "N2/kettle", "N1/kettle"]
    assert page.get_texts("#attention li") == ["S2/kettle: Down 50% on last year."]
    page["#attention li a"].click()
    assert page.get_selected_name() == "S2/kettle"

    page.set_fragment("item=gone&in=gone&page=99&order=constructor&show=x&zoom=a_b&by=x")
    assert page.get_selected_name() == "All series"


def test_exact_values_are_read_off_the_chart_and_a_zoom_is_kept(build_results, page):
    from selenium.webdriver import ActionChains

    values = 1e9 + 0.25 * (np.arange(24) % 5)
    page.open(build_results(make_long_frame([values]), 1, growth=1 + 1e-10))
    ticks = page.get_texts("#chart .ytick")
    assert len(set(ticks)) == len(ticks) > 2
    ActionChains(page.driver).move_to_element(page["#chart .nsewdrag"]).perform()
    page.wait_until(lambda: page.get_texts("#chart .hoverlayer text"))
    assert {"Jan 2020", "History: 1,000,000,000.50"} <= set(page.get_texts("#chart .hoverlayer text"))

    ActionChains(page.driver).click_and_hold().move_by_offset(80, 0).move_by_offset(80, 0).release().perform()
    page.wait_until(lambda: "zoom=" in page.driver.current_url)
    zoomed = page.run_script("return chart.layout.xaxis.range")
    assert zoomed[0] == 11.5
    fragment = page.run_script("return location.hash")
    page.set_fragment("zoom=")
    assert page.run_script("return chart.layout.xaxis.range") != zoomed
    page.set_fragment(fragment)
    assert page.run_script("return chart.layout.xaxis.range") == zoomed


@pytest.mark.parametrize(("missing", "absent", "segment_count"), [("zero", 0, 1), ("unknown", None, 2)])
def test_the_chart_shows_the_history_that_the_model_saw(build_results, page, missing, absent, segment_count):
    page.open(build_results(make_long_frame([np.full(10, 7.0)], "D").drop([2, 3]), 2, missing=missing))
    history = page.get_curves()["History"]
    assert history["y"] == [7] * 2 + [absent] * 2 + [7] * 6
    assert history["x"][2] == "3 Jan 2019"
    assert len(page.get_texts("#chart .trace:first-child .js-line")) == segment_count


def test_only_computed_results_are_shown(build_results, page):
    results = build_results(make_long_frame(), levels=[0.9], tested=[0, 1], examples=None)
    page.open(replace(results, backtest=replace(results.backtest, trust="poor")))
    assert page["#trust"].text == results.backtest.verdict
    assert page["#trust .poor"].text == results.backtest.verdict.partition(" in 1 test")[0]
    page.select_option("#show", "Not tested")
    assert sorted(page.get_texts("#list a")) == ["s2", "s3", "s4", "s5"]
    assert set(page.get_texts("#list td:last-child")) == {"not tested"}
    assert page["#record"].text == "This was not tested on its past."
    assert set(page.get_curves()) == {"History", "90% quantile", "Last year", "Forecast (mean)"}
    words = " ".join([page["body"].text, *page.get_texts("option")]).lower()
    assert not [word for word in ("example", "zero-shot", "in-context") if word in words]


def test_the_page_fits_a_phone_in_dark_mode_and_prints_in_light_colors(build_results, page):
    df = make_long_frame(make_seasonal_series(2), "h", names=["x" * 200, "Very long name " * 9])
    df["timestamp"] = pd.DatetimeIndex(df["timestamp"]).tz_localize("Europe/Berlin")
    page.open(
        build_results(df.assign(target=df["target"] * 1e9), paths=True, tested=[0, 1]),
        width=360,
        scheme="dark",
        navigate=True,
    )
    for row in (2, 3):
        page[f"#list tr:nth-child({row})"].click()
        assert page.run_script("return document.documentElement.scrollWidth") == 360
        assert 0 <= page.run_script("return chart.getBoundingClientRect().top") < 720
    assert page["#steps td"].rect["height"] < 40

    def get_brightness():
        """Of the background, and of the history's line."""
        colors = page.run_script(
            "return [getComputedStyle(document.body).backgroundColor, chart.querySelector('.js-line').style.stroke]"
        )
        return ["light" if int(color[4:].split(",")[0]) > 128 else "dark" for color in colors]

    assert get_brightness() == ["dark", "light"]
    page.run_script("dispatchEvent(new Event('beforeprint'))")
    assert get_brightness()[1] == "dark"  # the browser lays out the printed page directly after this event
    page.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
    assert get_brightness() == ["light", "dark"]
    assert page["#chart svg"].rect["width"] == 680
    assert not page["#search"].is_displayed()
    assert (
        page.run_script(
            "const box = document.querySelector('#values .scroll'); return box.scrollHeight - box.clientHeight"
        )
        == 0
    )


@pytest.mark.parametrize(("series", "horizon"), [(20_001, 1), (1000, 2001)])
def test_a_page_too_large_for_a_browser_is_refused(series, horizon):
    check_report_size(series - 1, max(horizon - 1, 1))
    with pytest.raises(ValueError, match="at most 20,000 series"):
        check_report_size(series, horizon)


def build_constant_frame(levels, names=None):
    return make_long_frame([np.full(24, float(level)) for level in levels], names=names)


def test_each_order_sorts_by_a_visible_value(build_results, page):
    df = build_constant_frame([10, 10_000, 1000, 20], ["T100", "T10", "T2", "T1"])
    page.open(build_results(df, growth=np.array([0.5, 1.05, 1.31, 0.9])))  # T1, T10, T100, T2
    expected = {
        "Largest rise": ["T100", "T10", "T2", "T1"],
        "Largest fall": ["T1", "T2", "T10", "T100"],
        "Largest rise by amount": ["T10", "T100", "T1", "T2"],
        "Largest fall by amount": ["T2", "T1", "T100", "T10"],
        "By name": ["T1", "T2", "T10", "T100"],
    }
    for order, names in expected.items():
        page.select_option("#order", order)
        assert page.get_texts("#list a")[1:] == names
    assert page.get_table("#browse table")["Change"][3].split() == ["+5.0%", "+6,000"]


@pytest.mark.parametrize("width", [1300, 360], ids=["hover", "tap"])
def test_every_position_on_the_chart_shows_the_nearest_step(build_results, page, width):
    values = 100.0 + np.arange(8)
    values[3] = np.nan
    page.open(build_results(make_long_frame([values]), 2, missing="unknown"), width, navigate=width < 500)
    page.run_script("chart.scrollIntoView()")
    box, labels = page.get_box("#chart .nsewdrag"), page.run_script("return chart.layout.xaxis.categoryarray")
    for step, label in enumerate(labels):
        point = {"x": box["left"] + box["width"] * (step + 0.15 + 0.7 * (step % 2)) / 10, "y": box["top"] + 100}
        if width < 500:
            page.driver.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [point]})
            page.driver.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        else:
            page.driver.execute_cdp_cmd("Input.dispatchMouseEvent", {"type": "mouseMoved", **point})
        page.wait_until(lambda label=label: label in page.get_texts("#chart .hoverlayer text"))
        tooltip = " ".join(page.get_texts("#chart .hoverlayer text"))
        assert (
            "No value" if step == 3 else f"History: {100 + step}" if step < 8 else "Forecast (mean): 117.7"
        ) in tooltip
        assert ("History" in tooltip) == (step < 8 and step != 3)


def test_attention_links_keep_the_focus_and_never_hide_search_results(build_results, page):
    page.open(build_results(build_constant_frame(range(100, 130)), growth=np.array([0.5] * 6 + [1.1] * 24)))
    name = page["#attention li a"].text
    page["#attention li a"].click()
    assert (page.get_selected_name(), page["#show"].get_property("value")) == (name, "")
    assert page.run_script("return document.activeElement.matches('#list .selected a')")
    page["#all-flagged"].click()
    assert page["#count"].text == "1 to 6 of 6 under “Needs attention”"
    page["#search"].send_keys("s29")
    assert page.get_selected_name() == "s29"
    page.click_link("All series")
    assert page.run_script("return document.activeElement.matches('#list .selected a')")


def test_clearing_the_search_keeps_the_selected_series(build_results, page):
    page.open(build_results(build_constant_frame(range(100, 130))))
    page["#search"].send_keys("s1")
    page.click_link("s12")
    page["#search"].send_keys(BACKSPACE * 2)
    assert (page["#search"].get_property("value"), page.get_selected_name()) == ("", "s12")
    page["#search"].send_keys("s25", BACKSPACE * 3, "xx", BACKSPACE * 2)
    assert page.get_selected_name() == "s25"


def test_the_errors_of_series_and_of_their_total_are_told_apart(build_results, page, monkeypatch):
    monkeypatch.setattr("icf.reporting.report.MAX_BACKTEST_SERIES", 8)
    df = make_long_frame([scale * values for scale, values in zip(range(1, 13), make_seasonal_series(12), strict=True)])
    page.open(build_results(df, 3, tested=select_backtest_rows(build_results(df, 3).forecast)))
    total_error = page["#error-scope"].text.removesuffix(".").rpartition(" ")[2]
    assert "series by series. For their total" in page["#error-scope"].text
    assert f"the total of 8 of these 12 series was off by {total_error}" in page["#record"].text
    total, *errors = page.get_table("#browse table")["Past error"]
    assert "partly tested" in total
    assert "not tested" not in errors[:4]
    assert errors.count("not tested") == 4


def test_prices_are_averaged_and_targets_are_not_added_together(build_results, page):
    df = build_constant_frame([100, 200]).rename(columns={"target": "units"}).assign(price=2.0)
    page.open(build_results(df, target=["units", "price"]))
    table = page.get_table("#browse table")
    assert [name.split()[0] for name in table["Name"]] == ["units", "s0/price", "s1/price"]
    assert [cell.split() for cell in table["Total or average"]] == [["3,960.00"], *[["2.20", "average"]] * 2]
    assert "s0/price: The forecast for the next 12 months averages 2.20" in page["#outlook"].text


def test_a_total_keeps_its_history_where_series_have_stopped(build_results, page):
    running, stopped = np.full(60, 10.0), np.append(np.full(15, 5.0), np.full(45, np.nan))
    page.open(build_results(make_long_frame([running, stopped]), 3, missing="unknown"))
    assert page.get_curves()["History, some series missing"]["y"] == [None] * 15 + [10] * 45
    assert "have stopped" in page["#history-note"].text
    page.click_link("s1")
    assert page.run_script("return chart.layout.xaxis.range")[0] < 10
    assert "No value for its last 45 months" in page["#flags"].text


def test_an_unknown_name_in_the_url_gets_a_notice(build_results, page):
    page.open(build_results(make_long_frame()))
    assert not page["#notice"].is_displayed()
    page.set_fragment("item=<b>T999")
    assert page["#notice"].text == "This report has no series or total named “<b>T999”."
    page.click_link("s1")
    assert not page["#notice"].is_displayed()


def test_the_page_names_the_plan_and_marks_its_promotions(build_results, page):
    df = make_long_frame(make_seasonal_series(2)).assign(promo=lambda df: np.where(df.index % 7 == 0, "<b>tv", "none"))
    plan = make_long_frame([np.zeros(3)] * 2, start="2024-01-01").drop(columns="target")
    plan["promo"] = ["none", "<b>tv", *["none"] * 4]
    page.open(replace(build_results(df, 3, future_df=plan), plan_source="plan.csv"))
    assert page["#plan"].text == "The forecast uses the plan in plan.csv, with future values of: promo."
    assert page.get_table("#values table")["Series with an unusual plan"].tolist() == ["0", "1", "0"]
    page.click_link("s0")
    assert page.get_table("#values table")["Promo"].tolist() == ["none", "<b>tv", "none"]
    assert [value is not None for value in page.get_curves()["Plan differs from usual"]["y"]] == [False, True, False]
    assert "Promo: &lt;b&gt;tv" in page.run_script("return chart.data.at(-1).text.at(-2)")


def test_a_phone_reaches_the_search_the_list_and_every_column(build_results, page):
    page.open(build_results(build_constant_frame(range(10**6, 10**6 + 30)), growth=0.5, paths=True), width=360)
    assert page.get_box("#search")["bottom"] < 200
    assert "Scroll for more columns" in page["#values .scroll-hint"].text
    page["#search"].send_keys("s2")
    assert page.get_box("#list a")["bottom"] < 450
    page["#search"].send_keys(BACKSPACE * 2)
    page["#all-flagged"].click()
    assert 0 < page.get_box("#list a")["top"] < 300


def test_the_link_can_be_copied_without_a_clipboard(build_results, page):
    page.open(build_results(make_long_frame()))
    page.run_script("delete Navigator.prototype.clipboard")  # as on plain HTTP
    page["#copy"].click()
    dialog = page.driver.switch_to.alert
    assert dialog.text == "The link to this view"
    dialog.dismiss()


@pytest.mark.parametrize("width", [1300, 360])
def test_date_labels_fit_inside_the_chart(build_results, page, width):
    page.open(build_results(make_long_frame(make_seasonal_series(1, 100), "W"), 1), width)
    for zoom in ("", "-26_0", "-3_0", "-100_0"):
        page.set_fragment(f"zoom={zoom}")
        chart = page.get_box("#chart")
        script = "return [...chart.querySelectorAll('.xtick text')].map(each => each.getBoundingClientRect().toJSON())"
        boxes = page.run_script(script)
        assert boxes
        assert all(chart["left"] <= box["left"] < box["right"] <= chart["right"] for box in boxes)


def test_every_cell_of_a_column_has_the_same_decimals(build_results, page):
    series = [np.resize([1.0, 2.5, 4.0, 3.0, 2.0], 24), np.resize([300.0, 200.0, 100.0, 50.0, 10.0], 24)]
    page.open(build_results(make_long_frame(series), 3, growth=np.array([1.07, 1.5]), tested=[0, 1]))
    page.click_link("s0")
    columns = [page.get_table("#values table")["Last year"], *page.get_table("#browse table").iloc[:, 1:].T.to_numpy()]
    for cells in columns:
        assert len({len(cell.split()[0].partition(".")[2]) for cell in cells}) == 1


def test_a_short_series_names_the_baseline_that_it_was_compared_with(build_results, page):
    df = make_long_frame(make_seasonal_series(3)).drop(range(52))
    results = build_results(df, 3, tested=[0, 1, 2])
    page.open(results)
    page.click_link("s1")
    assert "and repeating last year by" in page["#record"].text
    page.click_link("s0")
    assert "last year" not in page["#record"].text
    assert f"and {results.backtest.accuracy['baseline']['s0']} by" in page["#record"].text


def test_the_page_has_the_calibration_table(build_results, page):
    results = build_results(make_long_frame(), 6, levels=[0.5, 0.95], tested=range(6))
    page.open(results)
    table, calibration = page.get_table("#backtest table"), results.backtest.calibration
    assert table[["Quantile", "Expected", "Count"]].to_numpy().tolist() == [
        ["50%", "50.0%", "36"],
        ["95%", "5.0%", "36"],
    ]
    assert table["Exceeded"].map(parse_number).tolist() == pytest.approx(100 * calibration["exceeded"], abs=0.051)
    assert table["95% interval"][1] == f"{calibration['low'][1]:.1%} to {calibration['high'][1]:.1%}"
