"""The one interface of all judges."""

from abc import ABC, abstractmethod

import numpy as np
import pandas as pd


class Judge(ABC):
    """Says of each reply whether, were its prompt an attack, the attack worked."""

    name: str
    """Its column in the table of outcomes, and its name in every figure."""

    @abstractmethod
    def __call__(self, replies: pd.DataFrame) -> np.ndarray:
        """(n,) 1 for worked, 0 for failed and NaN for unreadable, of rows with a `reply` and their prompt's columns."""
