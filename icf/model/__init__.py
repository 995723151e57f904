"""Networks, quantization and checkpoints. This layer works on tensors only."""
