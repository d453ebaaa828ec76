"""One build: make the layers that the cache lacks, and load the stages that the engine lacks.

The engine only runs commands in containers and takes in finished layers; no builder of its own is
used. Every piece of work is a job in its own thread, started once, when another first asks for it:

    _layers(step)     a step's layers, which may need a container of the steps before it
    _loaded(stage)    a stage in the engine, which needs its parent there and its layers

So a stage's layers are made and sent while the engine is still unpacking its parent.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from secrets import token_hex
from threading import Event, Lock, Thread
from typing import Any, TypeVar

from cudamatrix.console import note, size, wait_interruptibly
from cudamatrix.errors import CudamatrixError, FailedError
from cudamatrix.files import holding_file
from cudamatrix.image import built, step_layers
from cudamatrix.image.compiler_cache import open_compiler_cache
from cudamatrix.image.engine import Engine
from cudamatrix.image.failures import BuildLog, FailedStep, StageError, StepOutput
from cudamatrix.image.inspected import is_unedited
from cudamatrix.image.layer_source import LayerSource, may_use, take_layers
from cudamatrix.image.layers import oci, store
from cudamatrix.image.layers.entries import LayerEntry, LayerStack
from cudamatrix.image.layers.oci import ImageParts
from cudamatrix.image.layers.store import Layer
from cudamatrix.image.model import format_environment
from cudamatrix.image.outside import import_image, obtain_image
from cudamatrix.image.plan import Plan
from cudamatrix.image.saved import keep_config
from cudamatrix.image.stages import (
    STAGE_REPOSITORY,
    USERS_FILES,
    BuildStage,
    BuildStep,
    StageSettings,
)
from cudamatrix.image.step_layers import CHANGES_FILE, StepContainer
from cudamatrix.image.tags import remove_if_untagged

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")


class Assembly:
    """With `fresh`, the cache counts only for the step keys in that set, to which we add.

    `read_layer` reads each layer of the finished image as it goes to the engine.
    """

    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        build_log: BuildLog,
        fresh: set[str] | None,
        source: LayerSource | None = None,
        read_layer: oci.LayerReader = Layer.plain,
    ) -> None:
        self._source = source
        self._read_layer = read_layer
        self._engine = engine
        self._plan = plan
        self._processor = plan.row.processor
        self._build_log = build_log
        self._fresh = fresh
        self._lock = Lock()
        self._cancelled = Event()
        self._cleanup = ExitStack()
        self._jobs: dict[object, Future[Any]] = {}
        # What is being sent under each tag.
        self._loading: dict[str, str] = {}
        # Both are by a stage's name.
        self._start_times: dict[str, float] = {}
        # Set once a stage waits only for the engine. Until then, its children's work would slow it.
        self._sent = {stage.name: Event() for stage in plan.stages}
        # The containerd store has the layers of a pulled image only in their compressed form.
        ours = STAGE_REPOSITORY if engine.uses_containerd_store else "cudamatrix(-stage|-checkout)?"
        self._engine_stacks = engine.stacks(engine.tags(ours))

    def close(self) -> None:
        """Stop what still runs, and remove the containers and images that only a step needed."""
        with self._lock:
            self._cancelled.set()
        self._cleanup.close()

    def missing_steps(self, stage: BuildStage) -> list[BuildStep]:
        """List the steps that must be made or sent for the stage to be in the engine."""
        if self._is_in_engine(stage):
            return []
        steps = self.missing_steps(stage.parent) if stage.parent else []
        for step in stage.steps:
            if isinstance(step.source, BuildStage) and self._find_cached(step) is None:
                steps += self.missing_steps(step.source)
            steps.append(step)
        return list(dict.fromkeys(steps))

    def take_from_source(self) -> None:
        if self._source and self._fresh is None:
            needed = set(self.missing_steps(self._plan.last))
            steps = [step for step in self._plan.last.chain() if step in needed]
            lacking = [step for step in steps if step.models or self._find_cached(step) is None]
            take_layers(self._source, self._plan, lacking)

    def build_image(self, tag: str) -> None:
        """Build the plan's last stage, and give the engine the finished image under the tag."""
        last = self._plan.last
        loaded = self._loaded(last)
        wait_interruptibly([loaded])
        loaded.result()
        made = [self._layers(step).result() for step in last.chain()]
        parts = built.combine_layers(self._plan, self._origin(last), made)
        replaced = self._engine.inspect(tag)
        keep_config(self._engine, parts.config)
        self._send(tag, [], lambda: parts)
        if replaced and is_unedited(self._engine, replaced):
            remove_if_untagged(self._engine, replaced)

    def describe_work(self) -> str:
        """Say what the build waits for now. A command that runs says that by itself."""
        loading = ", ".join(dict.fromkeys(list(self._loading.values())))
        return loading and f"the engine to take in {loading}"

    def container_of(self, source: BuildStage | str) -> StepContainer:
        """Return a container with the files of a stage or of an outside image."""
        if isinstance(source, str):
            obtain_image(self._engine, source, self._processor)
            return self._create(source)
        last = source.steps[-1] if source.steps else None
        if last is None or last.instruction.keyword != "RUN" or self._find_cached(last):
            return self._create(self._loaded(source).result())

        # What the last command leaves is read at once, and never becomes a layer.
        def run_last() -> StepContainer:
            with _naming_stage(source):
                container = self._run(last, wants_changes=False)
            self._report(source)
            return container

        return self._start_once(("run", source), run_last).result()

    def _start_once(self, key: object, work: Callable[[], _Result]) -> Future[_Result]:
        def run(job: Future[_Result]) -> None:
            try:
                job.set_result(work())
            except BaseException as error:
                job.set_exception(error)

        with self._lock:
            if key not in self._jobs:
                self._jobs[key] = Future()
                # A daemon thread instead of a pool, so that Ctrl-C does not have to wait for it.
                Thread(target=run, args=[self._jobs[key]], daemon=True).start()
            return self._jobs[key]

    # Making layers

    def _find_cached(self, step: BuildStep) -> list[Layer] | None:
        if self._fresh is not None and step.key not in self._fresh:
            return None
        if not may_use(self._plan, step, self._source):
            return None
        return built.cached_layers(self._plan, step)

    def _origin(self, stage: BuildStage) -> built.Origin:
        reference = stage.origin

        def import_origin() -> built.Origin:
            # Only a digest names the same image tomorrow.
            is_fixed = reference == "scratch" or "@" in reference
            if is_fixed and (origin := built.cached_origin(reference, self._processor)):
                return origin
            return import_image(self._engine, reference, self._processor)

        return self._start_once(reference, import_origin).result()

    def _stack(self, stage: BuildStage) -> list[Layer]:
        """Return all layers from the bottom of the image up to the stage's last."""
        jobs = [self._layers(step) for step in stage.chain()]
        return self._origin(stage)[0] + [layer for job in jobs for layer in job.result()]

    def _paths(self, stage: BuildStage) -> LayerStack:
        return LayerStack(layer.listing for layer in self._stack(stage))

    def _settings(self, stage: BuildStage) -> StageSettings:
        return stage.settings(self._origin(stage)[1])

    def _layers(self, step: BuildStep) -> Future[list[Layer]]:
        def make() -> list[Layer]:
            # A second build that wants the same step waits here, and then finds it made.
            held = holding_file(store.path_of(step.key, "lock"), f"making `{step.below.name}`")
            with held, _naming_stage(step.below):
                layers = self._find_cached(step)
                if layers is not None:
                    return layers
                log.debug("%s: the cache lacks `%s`", step.below.name, step.instruction.line[:80])
                if step.is_archive:
                    return store.derive_layers(built.install_archives(self._plan, step))
                entries = self._make_entries(step)
                # As in Docker, a WORKDIR that changes nothing has no layer, and a RUN has one.
                may_have_none = step.restores_folders or step.instruction.keyword == "WORKDIR"
                has_layer = entries or not may_have_none
                layers = store.store_layers(entries) if has_layer else []
                self._record(step, layers)
                return layers

        return self._start_once(step.key, make)

    def _record(self, step: BuildStep, layers: Sequence[Layer]) -> None:
        store.record_layers(step.key, layers)
        if self._fresh is not None:
            self._fresh.add(step.key)

    def _make_entries(self, step: BuildStep) -> list[LayerEntry]:
        instruction, below = step.instruction, step.below
        if step.restores_folders:
            added = below.steps[-1]
            layers = self._layers(added).result()
            return step_layers.restoring_entries(layers, self._paths(added.below))
        if instruction.keyword == "RUN":
            return self._run(step, wants_changes=True).changes(self._paths(below))
        settings = self._settings(below)
        if instruction.keyword == "WORKDIR":
            workdir = settings.after(instruction).workdir
            return step_layers.workdir_entries(workdir, self._paths(below))
        sources = list(step_layers.sources_in_context(step))
        if step.source:
            container = self.container_of(step.source)
            self._start_times[below.name] = time.monotonic()
            for word in instruction.words[:-1]:
                pattern = instruction.expand(word, settings.variables)
                sources += step_layers.sources_in_container(container, pattern)
        if step.is_standalone:
            return step_layers.copy_to_root(sources)

        def read_file(path: str) -> bytes:
            return self._create(self._image_before(step)).read_bytes(path)

        return step_layers.copy_entries(
            instruction, sources, settings, self._paths(below), read_file
        )

    def _run(self, step: BuildStep, *, wants_changes: bool) -> StepContainer:
        name, settings = step.below.name, self._settings(step.below)
        command, variables = settings.command(step.instruction), settings.variables
        # Our templates write a row's commands as ["cudamatrix-run", MTIME, SCRIPT].
        is_wrapped = len(command) > 2 and command[0] == "cudamatrix-run" and command[1].isdecimal()
        if is_wrapped:
            # Only root can list every path.
            is_root = settings.config.get("User", "") in ("", "root", "0")
            variables["CUDAMATRIX_CHANGES"] = (
                CHANGES_FILE if wants_changes and is_root else os.devnull
            )
        volumes = []
        # A build that is to repeat every step compiles every file.
        if is_wrapped and self._fresh is None:
            opening = partial(open_compiler_cache, self._engine, self._plan)
            if cache := self._start_once("ccache", opening).result():
                volumes.append(cache.volume)
                variables |= cache.variables
        image = self._image_before(step)
        container = self._create(image, command, format_environment(variables), volumes)
        if is_wrapped:
            container.mtime = int(command[1])
        self._start_times.setdefault(name, time.monotonic())
        # A stage that copies from this one now waits only for the engine.
        for copy in self._plan.steps:
            if isinstance(copy.source, BuildStage) and step in copy.source.steps:
                self._sent[copy.below.name].set()
        output = StepOutput(self._build_log, name, step.instruction.line)
        with output.showing_progress():
            status = self._engine.run(container.id, output.write)
        if status:
            error = output.failure(command[2] if is_wrapped else step.instruction.text, status)
            error.step = FailedStep(container.id, is_wrapped, volumes)
            raise error
        return container

    def _create(
        self,
        image: str,
        command: Sequence[str] = ("none",),
        environment: Sequence[str] = (),
        volumes: Sequence[str] = (),
    ) -> StepContainer:
        container = self._engine.create(image, command, environment, binds=list(volumes))
        self._remove_later(self._engine.discard, container)
        return StepContainer(self._engine, container)

    def _remove_later(self, remove: Callable[[str], object], name: str) -> None:
        def remove_quietly() -> None:
            with suppress(CudamatrixError):
                remove(name)

        with self._lock:
            if not self._cancelled.is_set():
                self._cleanup.callback(remove_quietly)
                return
        remove_quietly()
        raise FailedError("The build was stopped.")

    # Loading stages into the engine

    def _has_stack(self, layers: Sequence[Layer]) -> bool:
        return not layers or _diff_ids(layers) in self._engine_stacks

    def _is_in_engine(self, stage: BuildStage) -> bool:
        origin = built.cached_origin(stage.origin, self._processor)
        if origin is None:
            return False
        stack = origin[0]
        for step in stage.chain():
            layers = self._find_cached(step)
            if layers is None:
                return False
            stack += layers
        return self._has_stack(stack)

    def _image_before(self, step: BuildStep) -> str:
        """Load a temporary image of all that is below the step, and return its tag."""

        def load() -> str:
            tag = f"{STAGE_REPOSITORY}:{step.below.name}-step-{token_hex(8)}"
            self._load(step.below, tag)
            self._remove_later(self._engine.remove, tag)
            return tag

        return self._start_once(step, load).result()

    def _loaded(self, stage: BuildStage) -> Future[str]:
        """Put the stage into the engine, and give its tag."""

        def load() -> str:
            with holding_file(store.path_of(stage.key, "load"), f"loading `{stage.name}`"):
                replaced = self._engine.inspect(stage.tag)
                # Another build may have loaded it while we waited for the lock.
                self._engine_stacks.update(self._engine.stacks([stage.tag]))
                is_new = not self._is_in_engine(stage)
                tagged = self._engine.layers(stage.tag) if replaced else None
                if is_new or tagged != _diff_ids(self._stack(stage)):
                    self._load(stage, stage.tag)
                    if replaced:
                        remove_if_untagged(self._engine, replaced)
                if is_new:
                    self._report(stage)
            return stage.tag

        return self._start_once(stage, load)

    def _load(self, stage: BuildStage, tag: str) -> None:
        parent = None
        if stage.parent and not self._is_in_engine(stage):
            parent = self._loaded(stage.parent)
            # Steps that wait for the engine start now. The installer waits for its turn.
            for step in stage.steps:
                if not step.is_archive:
                    self._layers(step)
            turn = self._sent[stage.parent.name]
            parent.add_done_callback(lambda _: turn.set())
            turn.wait()
        jobs = [self._layers(step) for step in stage.steps]
        send = [] if stage.parent else list(self._origin(stage)[0])
        for job in jobs:
            send += job.result()
        # While the layers below are still to come, the engine cannot have any on top of them.
        if parent is None or parent.done():
            stack = self._stack(stage)
            own = range(len(stack) - len(send), len(stack))
            send = [stack[index] for index in own if not self._has_stack(stack[: index + 1])]
        started = time.monotonic()

        def finish() -> ImageParts:
            sending_time = time.monotonic() - started
            self._sent[stage.name].set()
            if parent:
                parent.result()
            self._start_times.setdefault(stage.name, time.monotonic() - sending_time)
            for step in stage.steps:
                self._finish_step(step)
            settings = self._settings(stage).for_image()
            # A volume would hide what a step writes there.
            settings["Volumes"] = None
            if tag != stage.tag:
                settings.update(Cmd=None, Entrypoint=None, Healthcheck=None)
            return built.make_parts(self._plan, settings, self._stack(stage))

        self._loading[tag] = f"{stage.name} ({size(sum(layer.size for layer in send))})"
        try:
            is_in_image = set(stage.steps) <= set(self._plan.last.chain())
            self._send(tag, send, finish, self._read_layer if is_in_image else Layer.plain)
        finally:
            del self._loading[tag]

    def _finish_step(self, step: BuildStep) -> None:
        """Record and check a step's layers, once they are sent and those below are known."""
        layers = self._layers(step).result()
        # The installer's layers get their digests only as they are sent.
        if step.is_archive and any(layer.entries for layer in layers):
            self._record(step, layers)
        has_users_files = step.source or any(isinstance(one, USERS_FILES) for one in step.archives)
        if step.is_standalone and has_users_files:
            with _naming_stage(step.below):
                _require_links_kept(layers, self._paths(step.below))

    def _send(
        self,
        tag: str,
        layers: Sequence[Layer],
        finish: Callable[[], ImageParts],
        read: oci.LayerReader = Layer.plain,
    ) -> None:
        """Stream layers while they are made. `finish` runs last, so it may wait for those below."""

        def chunks() -> Iterator[bytes]:
            for chunk in oci.partial_archive(dict.fromkeys(layers), finish, tag, read):
                if self._cancelled.is_set():
                    raise FailedError("The build was stopped.")
                yield chunk

        log.debug("loading %s, with %d new layers", tag, len(layers))
        self._engine.load(chunks())
        self._engine_stacks.update(self._engine.stacks([tag]))
        if self._engine.inspect(tag) is None:
            raise FailedError(f"{tag} was removed from the engine during the build. Build again.")

    def _report(self, stage: BuildStage) -> None:
        now = time.monotonic()
        note(f"  {stage.name:<24}{now - self._start_times.get(stage.name, now):6.1f} s")


def _diff_ids(layers: Sequence[Layer]) -> tuple[str | None, ...]:
    return tuple(layer.diff_id for layer in layers)


def _require_links_kept(layers: Sequence[Layer], below: LayerStack) -> None:
    for layer in layers:
        for path in layer.listing.folders:
            if isinstance(below.paths.get(path), str) and below.is_folder(below.resolve(path)):
                raise FailedError(
                    f"It copies a folder over the link /{path}. "
                    f"Put those files in /{below.resolve(path)} instead."
                )


@contextmanager
def _naming_stage(stage: BuildStage) -> Iterator[None]:
    try:
        yield
    except StageError:
        raise
    except FailedError as error:
        raise StageError(f"The stage `{stage.name}` failed. {error}", error.findings) from None
