"""A progress bar for the engine's pulls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from cudamatrix.console import note


@contextmanager
def transfer(total: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a callback for the engine's progress events. On a terminal, it updates a progress bar."""
    done: dict[str, int] = {}
    retried: set[str] = set()
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def advance(event: dict[str, Any]) -> None:
            layer, status = event.get("id", ""), event.get("status", "")
            if status.startswith("Retrying") and layer not in retried:
                retried.add(layer)
                note(f"  the transfer of layer {layer} broke off, and the engine is trying again")
            if status == "Downloading":
                current = (event.get("progressDetail") or {}).get("current", 0)
                bar.update(current - done.get(layer, 0))
                done[layer] = current

        yield advance
