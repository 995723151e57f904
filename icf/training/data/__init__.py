"""The panels that training samples from: real, augmented and synthetic."""
