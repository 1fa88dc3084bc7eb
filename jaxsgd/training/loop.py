"""A run from start to end. The host only evaluates, logs and saves."""

import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
import numpy as np
from ml_collections import ConfigDict

from jaxsgd import runs, trees
from jaxsgd.config import Settings
from jaxsgd.data.cache import cache_folder
from jaxsgd.errors import Diverged, RunError, UsageError
from jaxsgd.runs import Row, RunFolder
from jaxsgd.training.checkpoints import Checkpoints, Damaged, to_host
from jaxsgd.training.console import Console
from jaxsgd.training.curves import draw_curves, tensorboard
from jaxsgd.training.evaluation import Evaluator
from jaxsgd.training.feed import place_feed
from jaxsgd.training.network import TrainedModel
from jaxsgd.training.plan import Plan, make_plan
from jaxsgd.training.signals import deferred_signals, stop_for
from jaxsgd.training.step import Program, Worker

# Steps for one call. Each call maps its scratch memory afresh, and Ctrl-C waits for it to end.
_DISPATCH_SECONDS = 2.0
_SAVE_SECONDS = 60


class Trained(NamedTuple):
    model: TrainedModel
    metrics: list[Row]


def train(
    config: ConfigDict | Mapping[str, Any], workdir: str | os.PathLike[str] | None = None
) -> Trained:
    """Trains, or resumes or reports the run that `workdir` holds.

    Args:
      config: `jaxsgd.default_config()` with your changes, or a dict of the changes alone.
      workdir: the run's folder; by default under `runs/`, named after the settings.

    Returns:
      The trained model, and the metric rows.
    """
    return Run(make_plan(Settings.from_config(config)), workdir).finish()


@dataclasses.dataclass
class Progress:
    """What the host carries from step to step. It is saved with each checkpoint."""

    step: int = 0
    rows: list[Row] = dataclasses.field(default_factory=list)
    elapsed: float = 0.0
    training_seconds: float = 0.0  # since the last row


class Run:
    def __init__(self, plan: Plan, workdir: str | os.PathLike[str] | None, name: str = "run"):
        data = plan.dataset
        facts = {key: getattr(data, key) for key in ("fingerprint", "classes", "mean", "deviation")}
        devices = [device.device_kind for device in plan.sharding.mesh.devices]
        self.plan, self.program = plan, Program(plan)
        self.record = runs.describe(plan.written, plan.steps, facts, devices)
        self.folder = RunFolder(workdir or Path("runs", f"{name}-{runs.short_hash(self.record)}"))
        self.checkpoints = Checkpoints(
            self.folder.path / "checkpoints", plan.sharding, plan.settings.workers
        )
        self.console = Console(plan, self.folder.path)
        self.progress = Progress()
        self._saved_step = 0
        self._clock = time.monotonic()
        self._next_save = self._clock + _SAVE_SECONDS

    def finish(self) -> Trained:
        self.folder.check(self.record)
        try:
            if self._is_finished():
                self.console.say(f"The run in {self.folder.path} is already finished.")
            else:
                self._train()
        except OSError as error:
            raise RunError(f"cannot write in {self.folder.path}: {error.strerror}") from None
        finally:
            self.console.close()
        rows = self.folder.rows()
        self.console.conclude(rows)
        variables = self.folder.variables()
        return Trained(TrainedModel(self.plan.network, variables, self.plan.dataset.classes), rows)

    def _is_finished(self) -> bool:
        """Whether the last row is written, and the last checkpoint too unless all were deleted."""
        if [row["step"] for row in self.folder.rows()[-1:]] != [self.plan.steps]:
            return False
        return not self.checkpoints.folder.exists() or self.plan.steps in self.checkpoints.steps()

    def _train(self) -> None:
        _keep_compilations()
        seed, feed = np.uint32(self.plan.settings.seed), place_feed(self.plan)
        like = self.program.first.eval_shape(seed)
        # Tracing finds a model that does not fit the data, before anything is written.
        lowered = self.program.advance.lower(like, feed, np.int32(0))
        self.console.introduce(trees.size(like.params) // self.plan.settings.workers)
        with self._claim():
            stack = self._resume(like) or self.program.first(seed)
            self.folder.write_rows(self.progress.rows)
            self.console.say("Compiling")
            eager = jax.config.jax_disable_jit  # type: ignore[attr-defined]
            compiled = self.program.advance if eager else lowered.compile()
            evaluate = Evaluator(self.plan)
            with tensorboard(self.folder.path / "tensorboard", self.progress.rows) as log:
                self._loop(stack, lambda s, n: compiled(s, feed, np.int32(n)), evaluate, log)

    @contextlib.contextmanager
    def _claim(self) -> Iterator[None]:
        self.folder.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.folder.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UsageError(
                f"another run is using the workdir {self.folder.path}; "
                "wait for it, or give another workdir"
            ) from None
        with lock:
            self.folder.check(self.record)  # again, now that nobody else can write
            self.folder.create(self.record)
            self.checkpoints.folder.mkdir(exist_ok=True)
            yield

    def _resume(self, like: Worker) -> Worker | None:
        steps = self.checkpoints.steps()
        for step in steps:
            try:
                arrays, progress = self.checkpoints.read(step)
            except Damaged as damage:
                self.console.say(f"Skipping a checkpoint: {damage}")
                continue
            self.progress, self._saved_step = Progress(**progress), step
            self.console.say(f"Resuming after step {step:,}")
            return self.checkpoints.to_devices(arrays, like)
        if steps:
            raise RunError(
                f"every checkpoint in {self.checkpoints.folder} is damaged; "
                "restore that folder, or delete it to train from the start"
            )
        return None

    def _loop(
        self,
        stack: Worker,
        advance: Callable[[Worker, int], Worker],
        evaluate: Evaluator,
        log: Callable[[Row], None],
    ) -> None:
        plan, progress, stride = self.plan, self.progress, 1
        checkpoint_every = plan.settings.checkpoint_every
        self.console.start(progress.step)
        with deferred_signals() as signals:
            while progress.step < plan.steps:
                next_row = _next_multiple(progress.step, plan.eval_every, plan.steps)
                next_save = _next_multiple(
                    progress.step, checkpoint_every or plan.steps, plan.steps
                )
                steps = min(stride, next_row - progress.step, next_save - progress.step)
                started = time.perf_counter()
                stack = jax.block_until_ready(advance(stack, steps))
                seconds = time.perf_counter() - started
                stride = math.ceil(_DISPATCH_SECONDS * steps / seconds)
                progress.step += steps
                progress.training_seconds += seconds
                self.console.progress(progress.step)

                if (failures := to_host(stack.tally)["diverged_at"]).any():
                    raise self._diverged(failures[failures > 0].min())
                if progress.step == next_row:
                    stack = self._add_row(stack, evaluate, log)
                overdue = not checkpoint_every and time.monotonic() > self._next_save
                stopping = list(signals)
                if progress.step == next_save or overdue or stopping:
                    self._save(stack, draw=bool(overdue or stopping or progress.step == plan.steps))
                if stopping:
                    self.console.say(f"Saved step {progress.step:,}; the same command resumes")
                    raise stop_for(stopping[0])

    def _add_row(self, stack: Worker, evaluate: Evaluator, log: Callable[[Row], None]) -> Worker:
        progress = self.progress
        variables, figures = evaluate(stack)
        if not all(math.isfinite(value or 0) for value in figures.values()):
            raise self._diverged(progress.step)
        steps = progress.step - (progress.rows[-1]["step"] if progress.rows else 0)
        row = {
            "step": progress.step,
            "epoch": progress.step / self.plan.steps_per_epoch,
            **figures,
            "samples_per_second": steps * self.plan.samples_per_step / progress.training_seconds,
            "elapsed": self._elapsed(),
        }
        progress.rows.append(row)
        progress.training_seconds = 0.0
        self.folder.write_variables(variables)
        self.folder.add_row(row)
        log(row)
        self.console.row(row)
        return self.program.clear_tally(stack)

    def _save(self, stack: Worker, draw: bool) -> None:
        started, progress, arrays = time.monotonic(), self.progress, to_host(stack)
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise self._diverged(progress.step)
        if draw and progress.rows:
            written = self.plan.written
            title = "{model} on {dataset}: {workers} workers, {scheme}".format(**written)
            draw_curves(progress.rows, title, self.folder.path / "curves.png")
        self._elapsed()
        self.checkpoints.save(progress.step, arrays, dataclasses.asdict(progress))
        self.checkpoints.remove_before(self._saved_step)  # two stay, in case one is damaged
        self._saved_step = progress.step
        # A large state is saved less often, so that saving stays a small share of the run.
        self._next_save = time.monotonic() + max(_SAVE_SECONDS, 50 * (time.monotonic() - started))

    def _elapsed(self) -> float:
        self.progress.elapsed += time.monotonic() - self._clock
        self._clock = time.monotonic()
        return self.progress.elapsed

    def _diverged(self, step: int) -> Diverged:
        kept = f" The checkpoint of step {self._saved_step:,} is kept." if self._saved_step else ""
        return Diverged(
            f"training diverged at step {step:,}: the loss or the model is no longer finite. "
            f"Lower learning_rate (now {self.plan.settings.learning_rate:g}), or add a warm-up "
            f'with schedule="cosine(warmup=0.05)".{kept}'
        )


def _next_multiple(step: int, every: int, last: int) -> int:
    return min(step + every - step % every, last)


def _keep_compilations() -> None:
    """Turns on JAX's compilation cache. It holds code, so it goes in the user's own folder."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
