"""Running a model on panels: tokenization, decoding and the predictor."""
