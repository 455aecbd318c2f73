"""Changepoints as lists, and scores of found ones against true ones."""

from typing import Any

import numpy as np


def locations(mask: Any) -> list[Any]:
    """The indices at which a mask `[..., n]` is true, as plain lists nested like the batch."""
    mask = np.asarray(mask)
    if mask.ndim == 0 or mask.dtype != bool:
        raise ValueError(
            f"mask must be a boolean array [..., n], such as .is_change; got {mask.dtype}{list(mask.shape)}"
        )
    return np.flatnonzero(mask).tolist() if mask.ndim == 1 else [locations(row) for row in mask]
