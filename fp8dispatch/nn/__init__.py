"""Linear layers in FP8, and the converters that put them into a model."""
