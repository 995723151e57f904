"""The corpus, the losses and the one training loop."""
