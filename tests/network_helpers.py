import torch

from helpers import TINY_DECODER
from icf.model.checkpoint import Checkpoint
from icf.model.config import ModelConfig, NetworkConfig
from icf.model.icf_model import ICFModel

TINY_NETWORK = NetworkConfig(
    width=16, heads=2, hidden=16, layers=1, cross_layers=1, step_width=8, base_width=TINY_DECODER.width
)


def create_network_checkpoint():
    """Return a format 3 checkpoint with no zero weights, so that every part of the model affects the forecast."""
    config = ModelConfig(TINY_DECODER, network=TINY_NETWORK)
    torch.manual_seed(0)
    model = ICFModel(config)
    for parameter in model.network.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.05)
    return Checkpoint(config).replace_tensors(model)
