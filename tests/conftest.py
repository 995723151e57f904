import io
from types import SimpleNamespace

import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

from helpers import make_tiny_checkpoint
from icf import Forecaster
from icf.cli import main
from icf.cli.program import cli

settings.register_profile(
    "quick", derandomize=True, max_examples=20, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def tiny_forecaster():
    return Forecaster(make_tiny_checkpoint(), precision="float32")


@pytest.fixture(scope="session")
def cross_layer_forecaster():
    return Forecaster(make_tiny_checkpoint(cross_layers=2, cross_examples=8, cross_length=80), precision="float32")


@pytest.fixture(scope="session", params=["tiny_forecaster", "cross_layer_forecaster"])
def any_forecaster(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def tiny_model_directory(tiny_forecaster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    tiny_forecaster.save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def shipped_forecaster():
    return Forecaster.from_pretrained()


@pytest.fixture
def icf(tiny_model_directory, capsys):
    """Run the command line with the tiny model."""

    def run(command, *words):
        defaults = {"--model": str(tiny_model_directory), "--precision": "float32"}
        accepted = {flag for parameter in cli.commands[command].params for flag in parameter.opts}
        options = [f"{flag}={value}" for flag, value in defaults.items() if flag in accepted and flag not in words]
        with pytest.raises(SystemExit) as stop:
            main([command, "--quiet", *options, *map(str, words)])
        out, err = capsys.readouterr()

        def frame(**options):
            assert stop.value.code == 0, err
            return pd.read_csv(io.StringIO(out), **options)

        return SimpleNamespace(status=stop.value.code, out=out, err=err, frame=frame)

    return run
