"""Small synthetic features with the awkward traits of real ones."""

import numpy as np
from scipy import sparse


def activations(rows=400, width=30, signal=1.0, dtype=np.float32):
    """Correlated features on very different scales, with large means, an outlier dimension and dataset offsets."""
    generator = np.random.default_rng(0)
    datasets, y = np.arange(rows) % 4, (generator.random(rows) < 0.35).astype(int)
    latent = generator.normal(size=(rows, width)) + generator.normal(size=(4, width))[datasets]
    latent[:, :4] += signal * y[:, None]
    X = (latent / np.arange(1, width + 1)) @ generator.normal(size=(width, width))
    X = (X + 10 * generator.normal(size=width)) * generator.lognormal(size=width)
    X[:, 0] *= 1000
    return X.astype(dtype), y, datasets


def sae_features(rows=400, width=300, active=10):
    """Non-negative sparse rows of many lengths, the first of them empty, with features of skewed frequency."""
    generator = np.random.default_rng(0)
    datasets, y = np.arange(rows) % 4, (generator.random(rows) < 0.35).astype(int)
    columns = (width * generator.random((rows, active)) ** 4).astype(int)
    columns[:, 0] = np.where(generator.random(rows) < 0.9, y, 1 - y) + 7
    values = generator.lognormal(size=columns.shape) * generator.lognormal(size=(rows, 1))
    entries = values[1:].ravel(), (np.repeat(np.arange(1, rows), active), columns[1:].ravel())
    return sparse.csr_matrix(entries, shape=(rows, width), dtype=np.float32), y, datasets


def leave_one_out(datasets):
    return (datasets[:, None] != np.unique(datasets)).astype(np.float32)
