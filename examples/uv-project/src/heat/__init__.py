"""Heat spreading along a ring, computed on the GPU."""

import argparse

import cupy
import numpy


def spread(ring: cupy.ndarray | numpy.ndarray, steps: int) -> list[float]:
    xp = cupy.get_array_module(ring)
    for _ in range(steps):
        ring = (xp.roll(ring, 1) + 2 * ring + xp.roll(ring, -1)) / 4
    return ring.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--cpu", action="store_true", help="compute with NumPy")
    options = parser.parse_args()
    xp = numpy if options.cpu else cupy
    print(*spread(xp.array([0.0, 0.0, 16.0, 0.0, 0.0]), options.steps))
