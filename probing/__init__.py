"""Probes, evaluations and audits on a cache of activations."""

import lazy_loader

# Names load on first use, so that opening a cache never imports transformers. They are listed in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
