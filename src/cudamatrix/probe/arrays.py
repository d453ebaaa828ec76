"""Inputs and comparisons for the frameworks that speak NumPy. Small integers are exact even in TF32."""

from __future__ import annotations

from typing import Any

from .outcome import compare


def matrices() -> tuple[Any, Any]:
    import numpy

    a, b = numpy.arange(37 * 29) % 11 - 5, numpy.arange(29 * 53) % 13 - 6
    return a.reshape(37, 29).astype("float32"), b.reshape(29, 53).astype("float32")


def convolved_product() -> Any:
    """The product of `matrices`, convolved with a 2x1 filter of ones. On a GPU that takes cuBLAS and cuDNN."""
    a, b = matrices()
    return (a @ b)[1:] + (a @ b)[:-1]


def compare_arrays(what: str, got: Any, expected: Any) -> str:
    return compare(what, got.ravel().tolist(), expected.ravel().tolist(), 1e-2)
