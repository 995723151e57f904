"""Episodes: the forecasts that users ask for, posed on samples of the corpus."""

from dataclasses import dataclass

import numpy as np

from icf.core.panel import Panel
from icf.inference.collate import Block, build_block, collate_blocks
from icf.inference.sampler import Context, SamplerConfig, Source, group_targets, sample_context
from icf.model.config import OUTPUT_LENGTH
from icf.model.windows import Batch
from icf.training.data.corpus import Corpus
from icf.training.data.sample import PanelSample, compute_mean_magnitude, sample_cutoff_index, sample_log_uniform

# The longest horizon of a batch, and how often each is drawn. Long ones cost more, and are asked for less.
MAX_HORIZONS = {12: 0.3, 24: 0.38, 64: 0.24, 128: 0.08}
POOLS = {"panel": 0.52, "few": 0.15, "tiny": 0.06, "unrelated": 0.13, "mixed": 0.04, "own": 0.04, "none": 0.06}
MAX_TARGETS, MAX_QUERIES = 32, 80  # in an episode; the queries are its targets and some of its examples


@dataclass(frozen=True)
class TrainingBatch:
    inputs: Batch
    future_lengths: np.ndarray  # [w]: values after each cutoff, which only the loss reads
    weights: np.ndarray  # [b, q]: of each query's loss
    is_target: np.ndarray  # [b, q]

    @classmethod
    def from_blocks(cls, blocks: list[Block], token_count: int = 0) -> TrainingBatch:
        inputs, future_lengths = collate_blocks(blocks, token_count)
        columns = np.arange(inputs.targets.shape[1])
        target_counts, counts = np.array([[len(block.context.targets), len(block.targets)] for block in blocks]).T[
            ..., None
        ]
        # An episode's queries share the luck of their dates, so they count for less than in proportion.
        weights = np.where(columns < target_counts, 1 / (target_counts + 4), 0.6 / (counts - target_counts + 20))
        return cls(inputs, future_lengths, (weights * (columns < counts)).astype(np.float32), columns < target_counts)


def sample_batch(corpus: Corpus, rng: np.random.Generator, token_count: int, max_examples: int) -> TrainingBatch:
    """Episodes up to `token_count` tokens, and padded to it."""
    max_horizon = int(rng.choice(list(MAX_HORIZONS), p=list(MAX_HORIZONS.values())))
    blocks, room, misses = list[Block](), token_count, 0
    while misses < 2 or not blocks:
        sample = corpus.sample(rng, int(sample_log_uniform(rng, 5, max(max_examples // 2, MAX_TARGETS))), max_horizon)
        if context := pose_episode(corpus, sample, rng, max_examples):
            block = add_example_queries(build_block(context, slice(None)), rng)
            size = context.source.unpack_keys(np.union1d(block.targets, block.examples)).token_counts.sum()
            if size <= room:
                blocks.append(block)
                room -= size
            else:
                misses += 1
    return TrainingBatch.from_blocks(blocks, token_count)


def select_trainable(panel: Panel) -> Panel:
    """The series with two values or more."""
    first, stop = panel.observed_span
    return panel.take(np.flatnonzero(stop - first > 1))


def sample_origin(panel: Panel, horizon: int, rng: np.random.Generator) -> tuple[Panel, np.ndarray, np.ndarray]:
    """Some of the series, those that are running on a random date, and the position of that date in each.

    Every series of the `panel` needs two values.
    """
    pool = panel.take(rng.choice(len(panel), min(len(panel), 4 * MAX_TARGETS), replace=False))
    first, stop = pool.observed_span
    cutoff = first[0] + 1 + sample_cutoff_index(rng, stop[0] - first[0] - 1 - horizon // 2)
    # Half a step later, so that rounding a fractional date cannot cost a value.
    cutoffs = pool.count_steps_before(float(pool.get_dates(np.array(0), cutoff)) + 0.5)
    return pool, np.flatnonzero((first < cutoffs) & (cutoffs < stop)), cutoffs


def sample_panel_batch(panel: Panel, horizon: int, rng: np.random.Generator) -> TrainingBatch:
    """For fine-tuning: two episodes on the panel's own past, unaugmented."""
    blocks = []
    for _ in range(2):
        pool, series, cutoffs = sample_origin(panel, horizon, rng)
        series, source = series[: MAX_TARGETS // 2], Source(pool, len(pool))
        cohort = max(group_targets(source, series, cutoffs[series]), key=lambda cohort: len(cohort.series))
        config = SamplerConfig(max_examples=64, seed=int(rng.integers(1 << 31)))
        context = sample_context(source, cohort, min(horizon, OUTPUT_LENGTH), config)
        blocks.append(add_example_queries(build_block(context, slice(None)), rng))
    return TrainingBatch.from_blocks(blocks)


def pose_episode(corpus: Corpus, sample: PanelSample, rng: np.random.Generator, max_examples: int) -> Context | None:
    """Whole, short or empty targets, with their panel as the pool, or a few series, unrelated ones or none."""
    kind = rng.choice(list(POOLS), p=list(POOLS.values())) if max_examples else "none"
    values, horizon = sample.values.clip(-1e30, 1e30), sample.horizon
    now = values.shape[1] - horizon
    rows = np.flatnonzero(np.isfinite(values[:, max(now - 64, 0) : now]).any(1) & np.isfinite(sample.future).any(1))
    is_empty = kind in ("panel", "few") and rng.random() < (0.2 if sample.launch_count else 0.025)
    if sample.launch_count:
        rows = rows[rows < sample.launch_count]
        if is_empty and rows.size:  # go back to the date of their launch
            now = int(np.isfinite(values[rows]).argmax(1).min())
            values = values[:, : now + horizon]
    elif is_empty or rng.random() < (0.55 if kind == "unrelated" else 0.3):
        rows, length = rows[: -(-len(values) // 3)], 0 if is_empty else int(sample_log_uniform(rng, 1.3, 40))
        # A series that has just stopped selling would come with its history, so it is no young series of zeros.
        rows = rows[(np.abs(values[rows, max(now - length, 0) : now]) > 0).any(1) | (length > 5) | is_empty]
        values[rows[:MAX_TARGETS], : max(now - length, 0)] = np.nan
    elif rng.random() < 0.17:  # a young table
        values[:, : max(now - int(sample_log_uniform(rng, 10, 150)), 0)] = np.nan
    rows = rows[np.isfinite(values[rows, :now]).any(1) != is_empty]
    rows = rows[
        : int(sample_log_uniform(rng, 1, 6)) if kind == "tiny" else MAX_TARGETS if kind in ("panel", "none") else 12
    ]
    if not rows.size:
        return None

    others = rng.permutation(np.delete(values, rows, 0))
    if kind not in ("panel", "mixed"):
        others = others[: int(sample_log_uniform(rng, 1, 13)) * (kind == "few")]
    if kind in ("unrelated", "mixed"):
        others = np.vstack([others, _sample_unrelated(corpus, sample, rng, values[rows])])
    in_pool = kind == "tiny" or (not is_empty and rng.random() < {"panel": 0.8, "mixed": 0.8, "few": 0.3}.get(kind, 0))
    values, series = np.vstack([others, values[rows]]), len(others) + np.arange(len(rows))
    panel = Panel(
        values.ravel(), np.full(len(values), now + horizon), np.full(len(values), float(horizon)), sample.seasons
    )
    launched = np.full(len(others), bool(sample.launch_count)) if is_empty else None
    source = Source(panel, None if kind == "none" else len(others) + len(rows) * in_pool, launched)
    cohorts = group_targets(source, series, np.full(len(rows), now))
    config = SamplerConfig(
        max_examples=int(max_examples * sample_log_uniform(rng, *((0.04, 0.3) if rng.random() < 0.12 else (0.3, 1))))
        + 1,
        windows_per_series=int(sample_log_uniform(rng, 2, 16)),
        own_windows=int(rng.choice([0, 2, 4, 4, 8])),
        neighbor_windows=int(rng.choice([0, 4, 8, 8])),
        example_tokens=int(rng.choice([1, 2, 3, 4, 6])),
        running_tokens=int(rng.choice([4, 8, 12, 16])),
        align="age" if sample.launch_count and rng.random() < 0.1 else "calendar",
        seed=int(rng.integers(1 << 31)),
    )
    return sample_context(source, max(cohorts, key=lambda cohort: len(cohort.series) * rng.random()), horizon, config)


def _sample_unrelated(corpus: Corpus, sample: PanelSample, rng: np.random.Generator, targets: np.ndarray) -> np.ndarray:
    """Series of another panel, on the dates of `targets`."""
    count = int(sample_log_uniform(rng, 2, 13)) if rng.random() < 0.8 else 40
    # Users' unrelated series have the target's frequency, so a season that fits the calendar proves nothing.
    other = corpus.sample_same_frequency(rng, sample, count) if rng.random() < 0.7 else None
    other = other or corpus.sample(rng, count, max(sample.horizon, 12))
    values, width = np.full((len(other.values), targets.shape[1]), np.nan), min(other.values.shape[1], targets.shape[1])
    values[:, -width:] = other.values[:, -width:].clip(-1e30, 1e30)
    if rng.random() < 0.35:  # their size must not be all that gives them away
        values *= np.median(compute_mean_magnitude(targets[:, : -sample.horizon])) / np.median(
            compute_mean_magnitude(values)
        )
    return values


def add_example_queries(block: Block, rng: np.random.Generator) -> Block:
    """Every example is a forecast too, from the windows whose outcomes had ended by its own cutoff."""
    context, windows = block.context, block.context.source.unpack_keys(block.examples)
    chosen = rng.permutation(len(block.examples))[: MAX_QUERIES - len(block.targets)]
    dates = context.source.panel.get_dates(windows.series, windows.cutoffs)
    launches = context.private.get("launch", block.targets[:0]).ravel()
    is_public = np.isin(block.examples, np.concatenate([launches, *context.shared.values()]))
    is_own = windows.series[chosen, None] == windows.series
    visible = (dates + windows.outcome_lengths <= dates[chosen, None]) & (is_public | is_own)
    visible &= ~is_own | (windows.outcome_lengths > 0)
    return block._replace(
        targets=np.r_[block.targets, block.examples[chosen]], visible=np.vstack([block.visible, visible])
    )
