"""Build an image: build the stages that the engine lacks, then give the result a reproducible config."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any

from filelock import FileLock

from cudamatrix.console import note
from cudamatrix.errors import FailedError
from cudamatrix.files import cache_folder, holding_cache
from cudamatrix.image.build.config import image_id, is_unedited, labels_of, load_with_config
from cudamatrix.image.build.context import Contexts
from cudamatrix.image.build.link import link, standalone_stage
from cudamatrix.image.build.log import BuildLog, StageLog, without_run_wrapper
from cudamatrix.image.build.plan import INPUTS_LABEL, Plan, packages_of
from cudamatrix.image.build.preflight import require_amd64, require_space
from cudamatrix.image.build.stages import Stage
from cudamatrix.image.engine import Engine
from cudamatrix.lock.fetch import fetch


@dataclass(frozen=True)
class Built:
    """A built image. `reference` is the engine's own id for it, which stays valid if the tag moves."""

    id: str
    tag: str
    image_id: str
    size: int
    reference: str
    layers: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return {"id": self.id, "tag": self.tag, "image_id": self.image_id, "size": self.size}


def find_built(engine: Engine, plan: Plan, tag: str | None = None) -> Built | None:
    """The image under the plan's tag, if it was made from the plan's inputs."""
    tag = tag or plan.row.tag
    inspected = engine.inspect(tag)
    if inspected is None or labels_of(inspected).get(INPUTS_LABEL) != plan.inputs:
        return None
    if not is_unedited(engine, inspected):
        return None
    layers = tuple(inspected["RootFS"]["Layers"])
    return Built(plan.row.id, tag, image_id(engine, inspected), inspected["Size"], inspected["Id"], layers)


def require_built(engine: Engine, plan: Plan) -> Built:
    if built := find_built(engine, plan):
        return built
    inspected = engine.inspect(plan.row.tag)
    state = "was built from other inputs" if inspected else "is not built"
    if labels_of(inspected).get(INPUTS_LABEL) == plan.inputs:
        state = "was changed after it was built, so it is not what its inputs give"
    raise FailedError(f"{plan.row.id} {state}. Run `cudamatrix build {plan.row.id}`.")


class Builder:
    """Builds images. With `no_cache`, each stage is rebuilt once, however many images share it."""

    def __init__(self, engine: Engine, *, no_cache: bool = False) -> None:
        self.engine = engine
        self.no_cache = no_cache
        self._fresh: set[str] = set()

    def build(self, plan: Plan, tag: str | None = None) -> Built:
        tag = tag or plan.row.tag
        if not self.no_cache and (built := find_built(self.engine, plan, tag)):
            note(f"{plan.row.id}: up to date")
            return built
        note(f"{plan.row.id}: building")
        with holding_cache():
            return self._build(plan, tag)

    def build_stages(self, plan: Plan) -> None:
        """Build the stages that the engine lacks, and tag no image."""
        if stages := self._missing_stages(plan.last):
            require_amd64(self.engine)
            require_space(self.engine, stages)
            fetch(plan.lock, packages_of(stages), plan.row.dependencies, plan.matrix.folder)
            if plan.lock.base and self.engine.inspect(plan.lock.base) is None:
                note(f"  pulling {plan.lock.base}")
                self.engine.pull(plan.lock.base)
            self._build_stages(stages, plan.matrix.make_results_folder(plan.row) / "build.log")

    def _build(self, plan: Plan, tag: str) -> Built:
        self.build_stages(plan)
        replaced = self.engine.inspect(tag)
        is_ours = replaced and INPUTS_LABEL in labels_of(replaced) and is_unedited(self.engine, replaced)
        load_with_config(self.engine, plan, tag)
        self._remove_if_untagged(replaced if is_ours else None)
        built = find_built(self.engine, plan, tag)
        if built is None:
            raise FailedError(f"Another build took the tag {tag} at the same time. Build again.")
        return built

    def _has(self, stage: Stage) -> bool:
        return (not self.no_cache or stage.tag in self._fresh) and self.engine.inspect(stage.tag) is not None

    def _missing_stages(self, stage: Stage, found: list[Stage] | None = None) -> list[Stage]:
        """Return the stages that must be built for `stage`, dependencies first."""
        found = [] if found is None else found
        if stage not in found and not self._has(stage):
            for needed in stage.needs:
                self._missing_stages(needed, found)
            found.append(stage)
        return found

    def _build_stages(self, stages: list[Stage], log_path: Path) -> None:
        """Build the stages concurrently, so that the engine receives a stage's files while it builds those below."""
        submitted = {stage: standalone_stage(self.engine, stage) or stage for stage in stages}
        done: dict[Stage, Future[None]] = {stage: Future() for stage in stages}

        def wait_for(needs: Iterable[Stage]) -> None:
            for needed in done.keys() & needs:
                done[needed].result()

        def work(stage: Stage) -> None:
            try:
                # A second run that wants the same stage waits here, and then finds it built.
                with FileLock(cache_folder() / "stages" / f"{stage.key}.lock"):
                    if not self._has(stage):
                        self._build_stage(stage, submitted[stage], contexts, wait_for, StageLog(log, stage.name))
                done[stage].set_result(None)
            except BaseException as error:
                done[stage].set_exception(error)

        with Contexts([*submitted.values()]) as contexts, log_path.open("w", encoding="utf-8", buffering=1) as file:
            log = BuildLog(file)
            for stage in stages:
                # Daemon threads instead of a pool, so that Ctrl-C does not have to wait for them.
                Thread(target=work, args=[stage], daemon=True).start()
            wait(done.values())
        for outcome in done.values():
            outcome.result()

    def _build_stage(
        self,
        stage: Stage,
        submitted: Stage,
        contexts: Contexts,
        wait_for: Callable[[Iterable[Stage]], None],
        log: StageLog,
    ) -> None:
        """Build one stage and print its time, not counting the wait for the stages below.

        `submitted` is what the engine builds: the stage itself, or its standalone form, which is then linked.
        """
        replaced, started = self.engine.inspect(stage.tag), 0.0

        def start_after(needs: Iterable[Stage]) -> None:
            nonlocal started
            before = time.monotonic()
            wait_for(needs)
            started = started + time.monotonic() - before if started else time.monotonic()

        context = contexts.stream(submitted, lambda: start_after(submitted.needs))
        try:
            self.engine.build(context, submitted.tag, log.write, no_cache=self.no_cache)
        except FailedError as error:
            wait_for(submitted.needs)  # Their failure is not this stage's.
            details = filter(
                None, [log.excerpt(), without_run_wrapper(str(error)), log.advice(), f"The full log is {log.path}"]
            )
            raise FailedError("\n".join([f"The stage `{stage.name}` failed.", *details]), log.findings()) from None
        if submitted is not stage:
            link(self.engine, stage, submitted, lambda: start_after(stage.needs))
        self._fresh.add(stage.tag)
        self._remove_if_untagged(replaced)
        note(f"  {stage.name:<24}{time.monotonic() - started:6.1f} s")

    def _remove_if_untagged(self, replaced: dict[str, Any] | None) -> None:
        """Remove an image of ours that has lost its tag, unless someone gave it another."""
        now = self.engine.inspect(replaced["Id"]) if replaced else None
        if now and not now.get("RepoTags") and not now.get("RepoDigests"):
            self.engine.remove(now["Id"])
