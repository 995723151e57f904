"""The network and inference rules of checkpoint format 2. Frozen: saved checkpoints must keep their forecasts."""
