"""The features that `lodo extract` caches when it is not told which."""


def default_features(blocks: int, width: int) -> list[str]:
    """The recommended features for a model of this depth and width."""
    layers = sorted({round(share * (blocks - 1)) for share in (0.4, 0.55, 0.8, 1.0)})
    return [f"resid/{layer}/{read}" for layer in layers for read in ("turn_end", "mean", "max")]
