"""Corruptions of real tables: outliers, gaps, closures, level shifts, late starts, returns and garbage series."""

from dataclasses import replace

import numpy as np

from icf.training.data.sample import PanelSample, compute_mean_magnitude, sample_log_uniform


def apply_corruptions(rng: np.random.Generator, sample: PanelSample) -> PanelSample:
    """Most samples stay as they are. In the others, one or two corruptions affect some of the series."""
    if rng.random() > 0.3:
        return sample
    values, (count, width) = sample.values.copy(), sample.values.shape
    times, size, period = np.arange(width), compute_mean_magnitude(sample.values), round(sample.seasons.short)

    def sample_onsets(longest: float) -> np.ndarray:
        """Mostly a little before the forecast's start, and now and then after it."""
        back = (longest + 1) ** rng.random((count, 1)) * np.where(rng.random((count, 1)) < 0.1, -0.3, 1)
        return width - sample.horizon - back.astype(int)

    for corruption in rng.choice(9, rng.integers(1, 3), replace=False):
        is_affected = rng.random((count, 1)) < rng.choice([0.1, 0.3, 0.7])
        is_affected[0] = True
        if corruption == 0:
            spikes = (times == sample_onsets(60)) | (rng.random(values.shape) < rng.choice([0, 0.01]))
            heights = 10 ** rng.uniform(-0.2, rng.choice([1, 3]), (count, 1)) * size
            spikes &= (times < width - sample.horizon) | (heights < 10 * size)  # nobody can forecast a typing error
            values = np.where(is_affected & spikes, values + heights if rng.random() < 0.8 else 0 * values, values)
        elif corruption == 1:
            values[is_affected & (rng.random(values.shape) < sample_log_uniform(rng, 0.02, 0.5))] = np.nan
        elif corruption == 2:
            start = sample_onsets(100)
            gap = (times >= start) & (times < start + 60 ** rng.random((count, 1)))
            if rng.random() < 0.2:  # a backlog, booked just before the gap
                values += (
                    is_affected
                    * (times == start - 1)
                    * (times < width - sample.horizon)
                    * size
                    * sample_log_uniform(rng, 2, 40)
                )
            values[is_affected & gap & (times < width - sample.horizon)] = np.nan
        elif corruption == 3:  # discontinued, or closed for a while
            start = sample_onsets(80)
            stop = start + np.where(rng.random((count, 1)) < 0.75, width * 2, 8 ** rng.random((count, 1)))
            values[is_affected & (times >= start) & (times < stop)] *= 0
        elif corruption == 4 and period > 1:  # closed at one time of the season from now on, or busier then
            phase = (times - rng.integers(period, size=(count, 1))) % period < max(1, rng.integers(period // 3 + 1))
            values[is_affected & phase & (times >= sample_onsets(14) - period * rng.integers(1, 9))] *= rng.choice(
                [0, 0, 0, 0.5, 2]
            )
        elif corruption == 5:
            factors = np.exp(
                rng.normal(0, 0.6, (count, 1)) if rng.random() < 0.6 else rng.uniform(0.8, 3.3, (count, 1))
            )
            values *= np.where(is_affected & (times >= sample_onsets(60)), factors, 1)
        elif corruption == 6 and not sample.launch_count:  # listed a little before the first sale
            first_sale = width - sample.horizon + rng.integers(-3, 3, (count, 1))
            values[is_affected & (times < first_sale)] *= 0
            values[
                is_affected & (times < np.minimum(first_sale, width - sample.horizon) - rng.integers(1, 6, (count, 1)))
            ] = np.nan
        elif corruption == 7 and count > sample.launch_count + 1:
            garbage_series = [
                rng.standard_cauchy(width),
                times * 1.0,
                rng.lognormal(0, 3, width),
                np.full(width, 9999.0),
            ]
            values[-1] = garbage_series[rng.integers(4)] * size[-1] * 10 ** rng.uniform(-1, 4)
        elif corruption == 8 and rng.random() < 0.3:  # returns
            values = np.where(
                is_affected & (rng.random(values.shape) < 0.015), -size * rng.random() + 0 * values, values
            )
        elif corruption == 8:  # listed long ago, and never sold
            dormant = is_affected & (rng.random((count, 1)) < 0.5) | (np.arange(count) == 0)[:, None]
            start = width - sample.horizon - 7 * 12 ** rng.random((count, 1))
            values = np.where(dormant, np.where(times < start, np.nan, 0), values)
    return replace(sample, values=values)
