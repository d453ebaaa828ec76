"""Keep a row's lock in step with what only a build finds out.

Debian may have replaced a pinned file. An image that a template names by its tag may have changed.
"""

from collections.abc import Callable
from typing import TypeVar

from cudamatrix.console import note
from cudamatrix.errors import FailedError
from cudamatrix.files import write_text
from cudamatrix.image.builder import Builder
from cudamatrix.image.containers import EngineContainers
from cudamatrix.image.engine import connect
from cudamatrix.image.inspected import canonical_config
from cudamatrix.image.layers.oci import sha256_digest
from cudamatrix.image.model import Image
from cudamatrix.image.outside import obtain_image
from cudamatrix.image.plan import Plan
from cudamatrix.image.render import dockerfile_path
from cudamatrix.lock.sources.download import GoneError
from cudamatrix.lock.store import LockStore, unpatched_warning
from cudamatrix.matrix.model import Row
from cudamatrix.rules.target import Processor

_Result = TypeVar("_Result")


def with_current_plan(
    store: LockStore,
    row: Row,
    work: Callable[[Plan], _Result],
    *,
    locked: bool = False,
    has_engine: bool = True,
) -> tuple[Plan, _Result]:
    """Lock the row if it needs that, and do the work with its plan. `locked` changes no lock."""
    lock = store.current(row) if locked else store.ensure(row, EngineContainers())
    if unpatched := unpatched_warning(row, lock):
        note(unpatched)
    plan = Plan.of(store.matrix, row, lock)
    if has_engine:
        plan = pin_images(store, plan, locked=locked)
    while True:
        try:
            return plan, work(plan)
        except GoneError as error:
            if locked:
                raise
            # It brings the resolver, which a build should not wait for.
            from cudamatrix.lock.debian_updates import with_successors

            lock = with_successors(plan.lock, error, security=row.takes_security)
            store.replace(row, plan.lock, lock, "Debian has replaced some of its files")
            plan = Plan.of(store.matrix, row, lock)


def pin_images(store: LockStore, plan: Plan, *, locked: bool = False) -> Plan:
    """Pin the content of each image that a template names without a digest."""
    images = {name: _content_of(name, plan.row.processor) for name in plan.unpinned_images}
    if images == plan.lock.images:
        return plan
    changed = ", ".join(sorted({name for name, _ in images.items() ^ plan.lock.images.items()}))
    if locked:
        raise FailedError(
            f"{store.path(plan.row)} does not pin the content that {changed} has here.",
            remedy="Build without --locked, and commit the lock. "
            "A template that names IMAGE@sha256:... gets the same content on every host.",
        )
    lock = plan.lock.model_copy(update={"images": images})
    store.replace(plan.row, plan.lock, lock, f"a template takes other files from {changed}")
    return Plan.of(plan.matrix, plan.row, lock)


def _content_of(reference: str, processor: Processor) -> str:
    engine = connect()
    return sha256_digest(canonical_config(engine, obtain_image(engine, reference, processor)))


def build_dev(
    store: LockStore, row: Row, builder: Builder, *, locked: bool = False
) -> tuple[Plan, Image]:
    """Build the image with the row's `dev:` on top, after locking the row if it needs that."""

    def build(plan: Plan) -> tuple[Plan, Image]:
        write_text(dockerfile_path(store.matrix, row), plan.dockerfile)
        dev = plan.for_dev()
        return dev, builder.build(dev)

    if locked:
        store.current(row, dev=True)
    try:
        return with_current_plan(store, row, build, locked=locked)[1]
    except GoneError as error:
        dev = store.current(row).dev
        gone = [pin.name for pin in dev.packages if pin.sha256 in error.sha256s] if dev else []
        if locked or not gone:
            raise
    store.update(row, EngineContainers(), packages=gone)
    note(f"{row.id}: files of its `dev:` are gone, so {store.path(row)} has changed. Commit it.")
    return with_current_plan(store, row, build)[1]
