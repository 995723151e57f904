"""Every argument of every public method changes the result or is refused."""

import inspect
from dataclasses import fields
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from helpers import make_long_frame, make_seasonal_series
from icf import Backtest, Catalog, Explanation, Forecaster, Paths
from icf.core import options

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

HORIZON = 3
METHODS = ["predict", "predict_df", "simulate", "compare_plans", "backtest", "explain", "encode", "finetune"]
# Documented as having no effect: two arguments of Chronos-2, and the horizon of a catalog, which serves any.
WITHOUT_EFFECT = {("predict_df", "batch_size"), ("predict_df", "validate_inputs"), ("encode", "prediction_length")}


def build_sales():
    frame = make_long_frame(make_seasonal_series(4, 36))
    starts = pd.to_datetime(frame["item_id"].map({"s2": "2019-07-01", "s3": "2020-11-01"}))
    frame = frame[~(frame["timestamp"] < starts)].reset_index(drop=True)
    rng = np.random.default_rng(0)
    frame["promotion"] = (rng.random(len(frame)) < 0.3).astype(float)
    frame["target"] *= 1 + frame["promotion"]
    return frame.assign(
        region=frame["item_id"].map({"s0": "north", "s1": "north", "s2": "south", "s3": "south"}),
        in_stock=rng.random(len(frame)) < 0.9,
        visits=frame["target"].shift(-1).fillna(60),
    )


SALES = build_sales()
BASE = SALES[["item_id", "timestamp", "target", "promotion"]]
PLAN = pd.DataFrame({"timestamp": pd.date_range("2022-01-01", periods=HORIZON, freq="MS"), "promotion": [1.0, 0, 1]})
OUTLIER = BASE.assign(target=BASE["target"].mask(BASE.index == 20, 99_999_999))
TOTAL = BASE.groupby("timestamp", as_index=False)["target"].sum().assign(item_id="Total")
EVENTS = pd.DataFrame({"timestamp": pd.date_range("2019-03-01", periods=6, freq="7MS"), "holiday": "sale"})
WITH_EVENTS = BASE.assign(target=BASE["target"] * (1 + 2 * BASE["timestamp"].isin(EVENTS["timestamp"])))
CROSS_VALIDATION = (
    BASE.query("timestamp >= '2021-10-01'")
    .rename(columns={"item_id": "unique_id", "timestamp": "ds", "target": "y"})
    .assign(cutoff=pd.Timestamp("2021-09-01"), Other=50.0)[["unique_id", "ds", "cutoff", "y", "Other"]]
)

# For each argument: a value, and the frame on which it matters.
CASES = {
    "prediction_length": (2, BASE),
    "examples": (None, BASE),
    "cross_learning": (False, BASE),
    "future_df": (PLAN, BASE),
    "plans": ({"other": PLAN.assign(promotion=0.0)}, BASE),
    "covariates": (["visits"], BASE.assign(visits=SALES["visits"])),
    "known": (["promotion"], BASE),
    "holidays": (EVENTS, WITH_EVENTS),
    "hierarchy": (["region"], BASE.assign(region=SALES["region"])),
    "group_column": ("region", BASE.assign(region=SALES["region"])),
    "season": (5, BASE),
    "align": ("age", BASE),
    "like": (["s0"], BASE),
    "discontinued": (["s3"], BASE),
    "keep_outliers": (True, OUTLIER),
    "quantile_levels": ([0.95], BASE),
    "lower": (150, BASE),
    "upper": (50, BASE),
    "whole_numbers": (True, BASE),
    "id_column": ("code", BASE.assign(code=BASE["item_id"], item_id=BASE.index)),
    "timestamp_column": ("shipped", BASE.assign(shipped=BASE["timestamp"], timestamp=BASE.index)),
    "target": ("visits", BASE.assign(visits=SALES["visits"])),
    "freq": ("D", BASE),
    "missing": ("zero", BASE.drop(index=[28, 112])),
    "aggregate": ("sum", pd.concat([BASE, BASE.assign(target=1.0)], ignore_index=True)),
    "totals": ("keep", pd.concat([BASE, TOTAL], ignore_index=True)),
    "decimal": (",", BASE.assign(target=(BASE["target"] * 1000).map("{:,.0f}".format))),
    "day_first": (False, BASE.assign(timestamp=BASE["timestamp"].dt.strftime("%d/%m/%Y"))),
    "availability": ("in_stock", BASE.assign(in_stock=SALES["in_stock"])),
    "paths": (7, BASE),
    "origins": (2, BASE),
    "cutoffs": (["2021-06-01"], BASE),
    "ages": ([2], BASE),
    "over": (HORIZON, BASE),
    "baseline": (CROSS_VALIDATION, BASE),
    "item": ("s1", BASE),
    "top": (1, BASE),
    "method": ("head", BASE),
    "steps": (3, BASE),
    "seconds": (5, BASE),
}
# These values contradict their frame, or leave nothing to explain. The error shows that the argument is used.
REFUSED = {("predict_df", "freq"), ("predict_df", "day_first"), ("explain", "discontinued")}
# All methods share the reader. To save time, only `predict_df` shows each effect, and the others refuse a bad value.
READ_ARGUMENTS = {field.name for field in fields(options.ReadOptions)} - {"availability"}


def get_parameters(method):
    return list(inspect.signature(getattr(Forecaster, method)).parameters.values())[2:]


def serialize_result(result):
    match result:
        case pd.DataFrame():
            return result.to_csv()
        case Paths():
            return result.values.tobytes(), result.summary().to_csv()
        case Backtest():
            return result.forecasts.to_csv(), result.calibration.to_csv(), result.answer
        case Explanation():
            return str(result)
        case Catalog():
            arrays, header = result.panel.serialize()
            return [array.tobytes() for array in arrays.values()], header, result.names, str(result.groups)
    return result.quantiles.tobytes()


@pytest.fixture
def call_method(tiny_forecaster, monkeypatch):
    """Return a comparable form of the result or of the error. Training is replaced by a record of its arguments."""
    calls = []

    def record_training(checkpoint, panel, *settings):
        calls.append((panel.values.tobytes(), panel.ends.tobytes(), panel.seasons, settings))
        return SimpleNamespace(checkpoint=checkpoint)

    monkeypatch.setattr("icf.forecaster.finetune", record_training)

    def call(method, frame, /, **arguments):
        defaults = {
            "predict": {"examples": "auto"},
            "simulate": {"paths": 20},
            "backtest": {} if arguments.keys() & {"cutoffs", "ages", "baseline"} else {"origins": 1},
            "compare_plans": {"plans": {"first": PLAN}},
            "explain": {"item": "s0" if frame is OUTLIER else "s3", "top": 2},
        }
        data = [rows["target"].to_numpy() for _, rows in frame.groupby("item_id")] if method == "predict" else frame
        try:
            result = getattr(tiny_forecaster, method)(
                data, **{"prediction_length": HORIZON} | defaults.get(method, {}) | arguments
            )
        except ValueError as error:
            return error
        return calls[-1] if method == "finetune" else serialize_result(result)

    return call


@pytest.mark.parametrize("method", METHODS)
def test_every_argument_changes_the_result_or_is_refused(call_method, method):
    references, ignored, refused = {}, [], {}
    for name in (parameter.name for parameter in get_parameters(method)):
        if (method, name) in WITHOUT_EFFECT:
            continue
        # `compare_plans` uses every extra column anyway, so it can only check that the named ones exist.
        if (name in READ_ARGUMENTS and method != "predict_df") or (method, name) == ("compare_plans", "covariates"):
            error = call_method(method, BASE, **{name: "invalid"})
            assert isinstance(error, ValueError), name
            assert "invalid" in str(error)
            continue
        value, frame = CASES[name]
        if id(frame) not in references:
            references[id(frame)] = call_method(method, frame)
        result = call_method(method, frame, **{name: value})
        if repr(result) == repr(references[id(frame)]):
            ignored.append(name)
        elif isinstance(result, ValueError) and (method, name) not in REFUSED:
            refused[name] = str(result)
    assert not ignored
    assert not refused


@pytest.mark.parametrize("method", [*METHODS, "from_pretrained", "__init__"])
def test_methods_name_their_arguments_with_the_declared_defaults(method):
    classes = [each for each in vars(options).values() if isinstance(each, type) and issubclass(each, options.Options)]
    declared = {field.name: field.default for each in classes for field in fields(each)}
    for parameter in inspect.signature(getattr(Forecaster, method)).parameters.values():
        assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if parameter.name in declared and parameter.name != "examples":
            assert parameter.default == declared[parameter.name]


@pytest.mark.parametrize(
    ("method", "arguments"), [("predict_df", {"plans": {"cut": PLAN}}), ("explain", {"hierarchy": ["region"]})]
)
def test_an_argument_of_another_method_is_refused(tiny_forecaster, method, arguments):
    with pytest.raises(TypeError, match=next(iter(arguments))):
        getattr(tiny_forecaster, method)(BASE, HORIZON, **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"whole_numbers": "no"}, "whole_numbers must be True or False"),
        ({"keep_outliers": "no"}, "keep_outliers must be True or False"),
        ({"cross_learning": "no"}, "cross_learning must be True or False"),
        ({"cross_learning": False, "examples": BASE}, "contradicts examples"),
        ({"cross_learning": True, "examples": None}, "contradicts examples"),
        ({"lower": "0"}, "lower must be a number"),
        ({"upper": np.nan}, "upper must be a number"),
        ({"align": "date"}, "align must be 'calendar' or 'age'"),
        ({"future_df": pd.DataFrame()}, "future_df must be a frame"),
        ({"future_df": {"promotion": [1, 0, 1]}}, "future_df must be a frame"),
        ({"like": {"absent": ["s0"]}}, "like is given for 'absent'"),
        ({"like": ["absent"]}, "in neither the table nor the examples"),
        ({"discontinued": ["absent"]}, "no such series or column"),
        ({"availability": "absent"}, "no column 'absent' for availability"),
    ],
)
def test_an_invalid_value_is_refused(tiny_forecaster, arguments, message):
    with pytest.raises(ValueError, match=message):
        tiny_forecaster.predict_df(BASE, HORIZON, **arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {"seed": None},
        {"seed": -1},
        {"max_examples": 10**6},
        {"precision": "half"},
        {"progress": "no"},
        {"device": "cpu", "device_map": "cpu"},
    ],
)
def test_an_invalid_model_option_is_refused(tiny_forecaster, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        Forecaster(tiny_forecaster.checkpoint, **arguments)


@pytest.mark.parametrize("arguments", [{"holidays": "DE"}, {"missing": "zero"}, {"future_df": PLAN}])
def test_encoding_arrays_refuses_the_arguments_of_frames(tiny_forecaster, arguments):
    with pytest.raises(ValueError, match="takes only season"):
        tiny_forecaster.encode(make_seasonal_series(), HORIZON, **arguments)
