"""The stream of training samples, from real panels and synthetic ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from icf.core.panel import Panel, Seasons
from icf.io.datasets import Dataset
from icf.model.config import OUTPUT_LENGTH
from icf.training.data import activity, launches, synthetic
from icf.training.data.augmentation import cross_panels, sample_real_panel
from icf.training.data.corruptions import apply_corruptions
from icf.training.data.sample import PanelSample, panel_to_rows, rows_to_panel, sample_log_uniform

_GENERATORS = {
    "related": synthetic.generate_related,
    "activity": activity.generate_activity,
    "process": synthetic.generate_process,
    "plain": synthetic.generate_plain,
    "sparse": synthetic.generate_sparse,
    "lumpy": synthetic.generate_lumpy,
    "peaks": synthetic.generate_peaks,
    "launches": launches.generate_launches,
    "motifs": launches.generate_motifs,
}


@dataclass
class Mixture:
    """Relative shares of the samples."""

    real: float = 0.2
    crossed: float = 0.28
    real_launches: float = 0.06
    related: float = 0.1
    activity: float = 0.06
    process: float = 0.06
    plain: float = 0.045
    sparse: float = 0.035
    lumpy: float = 0.02
    peaks: float = 0.01
    launches: float = 0.1
    motifs: float = 0.03


REAL_MIXTURE = Mixture(**dict.fromkeys(vars(Mixture()), 0.0) | {"real": 1, "real_launches": 0.04})


def get_family(dataset: Dataset) -> str:
    return str(dataset.metadata.get("family", dataset.name))


class Corpus:
    def __init__(self, datasets: Sequence[Dataset], mixture: Mixture) -> None:
        self.datasets, self.rows = datasets, [panel_to_rows(dataset.panel) for dataset in datasets]
        # Large families and common frequencies count for more, but less than in proportion.
        families, frequencies = Counter(map(get_family, datasets)), Counter(each.panel.seasons for each in datasets)
        weights = np.array([families[get_family(d)] ** -0.5 * frequencies[d.panel.seasons] ** -0.25 for d in datasets])
        weights *= [min(np.count_nonzero(rows == rows) / 10_000, 2) ** 0.3 for rows in self.rows]
        are_launches = [bool(dataset.metadata.get("new_product")) for dataset in datasets]
        self.weights = {
            "real": weights,
            "crossed": weights,
            "real_launches": weights * [_has_launches(rows) for rows in self.rows] * np.where(are_launches, 5, 1),
        }
        self.horizons = np.array([dataset.horizon for dataset in datasets])
        shares = {
            kind: share for kind, share in asdict(mixture).items() if kind in _GENERATORS or self.weights[kind].any()
        }
        self.kinds, self.shares = list(shares), np.array(list(shares.values())) / sum(shares.values())

    def sample(self, rng: np.random.Generator, count: int, max_horizon: int = OUTPUT_LENGTH) -> PanelSample:
        """About `count` series, with a horizon of at most `max_horizon`."""
        # Real panels say little about how intervals grow over long horizons, and simple processes say it exactly.
        shares = self.shares * [4 if kind == "plain" and max_horizon == OUTPUT_LENGTH else 1 for kind in self.kinds]
        kind = self.kinds[rng.choice(len(self.kinds), p=shares / shares.sum())]
        if kind in _GENERATORS:
            sample = _GENERATORS[kind](rng, count, max_horizon)
        else:
            weights = (
                self.weights[kind]
                * np.minimum(4 * self.horizons / max_horizon, max_horizon / self.horizons).clip(max=1) ** 2
            )
            index = rng.choice(len(weights), p=weights / weights.sum())
            horizon = int(
                np.clip(
                    self.horizons[index] * sample_log_uniform(rng, 0.5, 2),
                    1 + max_horizon // 4 * (max_horizon > 32),
                    max_horizon,
                )
            )
            horizon = horizon if rng.random() < 0.97 else int(rng.integers(1, 4))
            seasons = self.datasets[index].panel.seasons
            sample = sample_real_panel(rng, self.rows[index], seasons, horizon, count, kind == "real_launches")
            if kind == "crossed" and (other := self.sample_same_frequency(rng, sample, count)):
                sample = cross_panels(rng, sample, other)
        return apply_corruptions(rng, replace(sample, seasons=Seasons()) if rng.random() < 0.03 else sample)

    def sample_same_frequency(self, rng: np.random.Generator, sample: PanelSample, count: int) -> PanelSample | None:
        """From any real panel with the sample's seasons, at a date of its own."""
        weights = self.weights["real"] * [each.panel.seasons == sample.seasons for each in self.datasets]
        if not weights.any():
            return None
        rows = self.rows[rng.choice(len(weights), p=weights / weights.sum())]
        return sample_real_panel(rng, rows, sample.seasons, sample.horizon, count, False)

    def sample_panel(self, rng: np.random.Generator) -> tuple[Panel, int]:
        """A sample with its past and future in one, and its horizon."""
        sample = self.sample(rng, 32, rng.choice([24, 24, 64, OUTPUT_LENGTH]))
        return rows_to_panel(sample.values, sample.seasons), sample.horizon


def _has_launches(rows: np.ndarray) -> bool:
    """Whether many series begin on dates of their own."""
    starts = np.argmax(~np.isnan(rows), 1)
    return len(np.unique(starts)) >= max(8, len(rows) / 8)
