"""Make a checkpoint by running a recipe's stages.

    python recipes/continue_pretraining.py recipes/own_panels.toml data=DIRECTORY output=runs/mine
    accelerate launch recipes/continue_pretraining.py recipes/paper.toml data=DIRECTORY

Any setting can be overridden, as in `examples.schedule.steps=10`. Without `data`, it trains on
synthetic panels alone. Run the same command again to resume. The checkpoint is OUTPUT/checkpoint.
"""

import sys

from icf.training.pretraining import run_recipe
from icf.training.recipe import read_recipe

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        raise SystemExit(__doc__)
    run_recipe(read_recipe(sys.argv[1], sys.argv[2:]))
