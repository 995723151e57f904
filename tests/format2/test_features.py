import pytest
import torch

from icf.format2.features import CYCLES, LOOKBACK, decompose, forecast_seasonal_drift

STEPS, LEVEL = 28, torch.tensor([[10.0]])


def make_daily_values(times, scale=1):
    """Return normalized values with a weekly profile, and a ramp that starts after the cutoff."""
    return scale * LEVEL * (0.3 * (times % 7 > 4) + 0.02 * times.clamp(min=0)).exp() - LEVEL


@pytest.mark.parametrize("years", [1, CYCLES])
def test_the_drift_follows_earlier_years_from_the_current_level(years):
    decomposition = decompose(make_daily_values(torch.arange(-128, 0)), LEVEL, torch.tensor([[7.0]]), STEPS)
    earlier = make_daily_values(torch.arange(-LOOKBACK, STEPS), scale=0.6).repeat(CYCLES, 1)[None]
    earlier[:, years:] = torch.nan
    actual = forecast_seasonal_drift(decomposition, earlier, LEVEL) + LEVEL
    expected = (make_daily_values(torch.arange(STEPS)) + LEVEL)[..., None].expand_as(actual)
    torch.testing.assert_close(actual[:, 10:-10], expected[:, 10:-10], rtol=0.01, atol=0)


def test_there_is_no_drift_without_an_earlier_year():
    decomposition = decompose(make_daily_values(torch.arange(-128, 0)), LEVEL, torch.tensor([[7.0]]), STEPS)
    assert (
        forecast_seasonal_drift(decomposition, torch.full((1, CYCLES, LOOKBACK + STEPS), torch.nan), LEVEL)
        .isnan()
        .all()
    )
