"""A run from start to end. The host only evaluates, logs and saves."""

import math
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsgd import trees
from jaxsgd.config import Config, Settings
from jaxsgd.data.cache import cache_folder
from jaxsgd.errors import Diverged, RunError, first_line
from jaxsgd.hosts import cluster, messages
from jaxsgd.hosts.meetings import Meetings
from jaxsgd.metrics import Row, has_ended
from jaxsgd.training.checkpoints import local_values
from jaxsgd.training.console import Console
from jaxsgd.training.evaluation import Evaluator
from jaxsgd.training.feed import supply_for
from jaxsgd.training.logbook import Logbook
from jaxsgd.training.memory import check_fits
from jaxsgd.training.pace import Pace
from jaxsgd.training.plan import Plan
from jaxsgd.training.planning import make_plan, reader_for
from jaxsgd.training.signals import deferred_signals, stop_for
from jaxsgd.training.step import Program, Worker
from jaxsgd.training.store import Progress, Store, Workdir
from jaxsgd.training.trained import TrainedModel

_SAVE_SECONDS = 60

Advance = Callable[[Worker, int], Worker]


class Trained(NamedTuple):
    model: TrainedModel
    metrics: list[Row]


def train(config: Config, workdir: Workdir = None, *, same_code: bool = False) -> Trained:
    """Trains, or resumes or reports the run that `workdir` holds.

    Args:
      config: `jaxsgd.default_config()` with your changes, or a dict of the changes alone.
      workdir: the run's folder; by default under `runs/`, named after the settings.
      same_code: says that your own objects are unchanged, where an upgrade leaves that unknown.

    Returns:
      The trained model, and the metric rows.
    """
    plan = make_plan(Settings.from_config(config), reader_for(workdir))
    return Run(plan, workdir, same_code=same_code).finish()


class Run:
    """`sibling` is a run that differs only in its seed, and lends its compiled programs."""

    def __init__(
        self,
        plan: Plan,
        workdir: Workdir,
        name: str = "run",
        sibling: "Run | None" = None,
        same_code: bool = False,
    ) -> None:
        self.plan = plan
        self.program: Program = sibling.program if sibling else Program(plan)
        self.evaluate: Evaluator = sibling.evaluate if sibling else Evaluator(plan)
        self.store = Store(plan, workdir, name, same_code)
        self.console = Console(plan, self.store.folder.path)
        self.logbook = Logbook(plan, self.store.folder)
        self.progress = Progress()
        self._clock = time.monotonic()
        self._next_save = self._clock + _SAVE_SECONDS

    def finish(self) -> Trained:
        folder = self.store.folder
        try:
            self.store.check()
            earlier = self.store.finished_rows()
            rows = earlier or self._train()
        except OSError as error:
            cause = error.strerror or error
            raise RunError(f"cannot write in {folder.path}: {cause}. {self._advice()}") from None
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if cluster.count() == 1 or not re.search("Gloo|UNAVAILABLE", str(error)):
                raise
            cause = first_line(error).rpartition("] ")[2]
            raise RunError(f"lost a host ({cause}). {self._advice()}") from None
        finally:
            self.console.close()
        self.console.conclude(rows, bool(earlier), folder.record()["closes_last_round"])
        return Trained(self._model(folder.variables(like=self.plan.variables)), rows)

    def _model(self, variables: Any) -> TrainedModel:
        variables = jax.tree.map(lambda leaf: leaf, variables)  # a callback may change its dicts
        return TrainedModel(self.plan.network, variables, self.plan.dataset.classes)

    @property
    def _ended(self) -> bool:
        return has_ended(self.progress.rows, self.plan.steps)

    def _train(self) -> list[Row]:
        _keep_compilations()
        given = np.uint32(self.plan.settings.seed), self.plan.weights
        like = self.program.first.eval_shape(*given)
        advance, pace = self._compile(like)
        with self.store.claim():
            resumed = self.store.resume(like, self.console.say)
            stack, self.progress = resumed or (self.program.first(*given), self.progress)
            self.store.write_record(self._ended)
            self.logbook.start(self.progress.rows)
            self.console.start(self.progress.step)
            if self._ended:  # only the other files were missing
                closes = self.store.folder.record()["closes_last_round"]
                variables, _ = self.evaluate(self.program.close(stack) if closes else stack)
                self.store.folder.write_variables(variables)
                self.logbook.draw(self.progress.rows)
            self._loop(stack, advance, pace)
        return self.progress.rows

    def _compile(self, like: Worker) -> tuple[Advance, Pace]:
        """Everything that can still be refused is refused here, before anything is written."""
        plan, program, supply = self.plan, self.program.advance, supply_for(self.plan)
        held = {"state": trees.nbytes(like) / plan.devices, "data": supply.nbytes}
        batches = 4 * plan.network.input_values * plan.samples_per_step
        check_fits(plan, **held, scratch=(trees.nbytes(like.params) + batches) / plan.devices)
        lowered = program.lower(like, next(supply.feeds(0, 1))[0], np.int32(0))
        self.console.introduce({"params": like.params, **like.stats})
        scratch = 0
        if not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            program = lowered.compile()
            scratch = program.memory_analysis().temp_size_in_bytes
            check_fits(plan, **held, scratch=scratch)

        def advance(stack: Worker, steps: int) -> Worker:
            for feed, served in supply.feeds(self.progress.step, steps):
                stack = jax.block_until_ready(program(stack, feed, np.int32(served)))
            return stack

        host_devices = [d for d in plan.sharding.mesh.local_devices if d.platform == "cpu"]
        return advance, Pace(scratch * len(host_devices))

    def _loop(self, stack: Worker, advance: Advance, pace: Pace) -> None:
        plan, progress, signal = self.plan, self.progress, None
        save_every = plan.settings.checkpoint_every
        meetings = Meetings(progress.step)
        with deferred_signals() as signals:
            while not self._ended and not signal:
                unsaved = not save_every and progress.step > self.store.saved_step
                if signals or (unsaved and time.monotonic() > self._next_save):
                    meetings.call(signals[0] if signals else 0)
                next_row, next_save = (
                    min(progress.step + every - progress.step % every, plan.steps)
                    for every in (plan.eval_every, save_every or plan.steps)
                )
                end = meetings.allow(min(progress.step + pace.steps, next_row, next_save))
                if steps := end - progress.step:
                    stack, seconds = self._advance(stack, advance, steps)
                    pace.adjust(steps / seconds, evaluating=end == next_row)
                if end == next_row:
                    stack = self._add_row(stack)
                signal = meetings.attend(end)
                if pause := signal is not None or self._ended:
                    self.logbook.draw(progress.rows)
                if (pause or end == next_save) and end > self.store.saved_step:
                    self._save(stack)
            meetings.close()
        if signal := signal or next(iter(signals), 0):  # even one that came with the last step
            self.console.say(f"Stopped after step {progress.step:,}; the same command resumes")
            raise stop_for(signal)

    def _advance(self, stack: Worker, advance: Advance, steps: int) -> tuple[Worker, float]:
        started = time.perf_counter()
        stack = advance(stack, steps)
        seconds = time.perf_counter() - started
        self.progress.step += steps
        self.progress.training_seconds += seconds
        self.console.progress(self.progress.step)
        if (failures := np.concatenate(list(local_values(stack.tally.diverged_at)))).any():
            step = failures[failures > 0].min()
            raise self._diverged(step, at_once=step == 1)
        return stack, seconds

    def _add_row(self, stack: Worker) -> Worker:
        """The last row comes from a closed copy. `stack` stays as a longer run would have it."""
        progress, is_last = self.progress, self.progress.step == self.plan.steps
        row, variables = self._measure(self.program.close(stack) if is_last else stack)
        if self._callback_stops(row, variables) and not is_last:
            row, variables = self._measure(self.program.close(stack))
            row["stopped"] = True
        progress.rows.append(row)
        progress.training_seconds = 0.0
        self.logbook.add(row, variables)
        self.console.row(row)
        return self.program.clear_tally(stack)

    def _measure(self, stack: Worker) -> tuple[Row, Any]:
        """A row, and the variables of the model that it is about."""
        progress, evaluate = self.progress, self.evaluate
        variables, figures = evaluate(stack)
        if failed := [name for name, value in figures.items() if not math.isfinite(value or 0)]:
            if {f"{self.plan.held_out}_loss", "consensus_distance"}.isdisjoint(failed):
                raise RunError(
                    f"{failed[0]} is not finite after step {progress.step:,}, although the loss "
                    "is; keep that figure from dividing by 0, with jnp.where for one"
                )
            raise self._diverged(progress.step)
        steps = progress.step - (progress.rows[-1]["step"] if progress.rows else 0)
        row = {
            "step": progress.step,
            "epoch": progress.step / self.plan.steps_per_epoch,
            **figures,
            "evaluation_bytes": (len(progress.rows) + 1) * evaluate.bytes_sent(stack),
            "samples_per_second": steps * self.plan.samples_per_step / progress.training_seconds,
            "elapsed": self._elapsed(),
        }
        return row, variables

    def _callback_stops(self, row: Row, variables: Any) -> bool:
        """Only True counts, and NumPy's or JAX's: a callback often ends in a call that logs."""
        callback = self.plan.settings.callback
        if callback is None and cluster.count() == 1:
            return False
        answer = callback and cluster.index() == 0 and callback(dict(row), self._model(variables))
        is_flag = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
        return any(messages.share(bool(is_flag and np.size(answer) == 1 and answer)))

    def _save(self, stack: Worker) -> None:
        started = time.monotonic()
        if not _is_sound(stack):
            raise self._diverged(self.progress.step)
        self._elapsed()
        self.store.save(stack, self.progress)
        # A large state is saved less often, so that saving stays a small share of the run.
        self._next_save = time.monotonic() + max(_SAVE_SECONDS, 50 * (time.monotonic() - started))

    def _elapsed(self) -> float:
        self.progress.elapsed += time.monotonic() - self._clock
        self._clock = time.monotonic()
        return self.progress.elapsed

    def _diverged(self, step: int, at_once: bool = False) -> Diverged:
        saved = self.store.saved_step
        message = (
            f"training diverged at step {step:,}: the loss or the model is no longer finite. "
            f"Lower learning_rate (now {self.plan.settings.learning_rate:g}), or add a warm-up "
            'with schedule="cosine(warmup=0.05)".'
        ) + (f" The checkpoint of step {saved:,} is kept." if saved else "")
        if at_once:
            message = (
                "training diverged at step 1: the first loss is not finite, whatever the rate. "
                "Look for ids or labels past the model's range, and for a log or a division at 0."
            )
        self.logbook.draw(self.progress.rows)
        self.store.folder.write_divergence(message)
        return Diverged(message)

    def _advice(self) -> str:
        saved = self.store.saved_step
        again = f"resumes after step {saved:,}" if saved else "tries again"
        return f"Once that is cured, the same command {again}."


def _is_sound(stack: Worker) -> bool:
    """Whether the model is finite and nothing is NaN. An optimizer may hold infinity by design."""

    def extremes(tree: Any) -> np.ndarray:
        pieces = (abs(x) if np.iscomplexobj(x) else x for x in local_values(tree))
        return np.array([(piece.min(), piece.max()) for piece in pieces], float)

    model = extremes((stack.params, stack.stats))
    return bool(np.isfinite(model).all() and not np.isnan(extremes(stack.state)).any())


def _keep_compilations() -> None:
    """Turns on JAX's compilation cache. It holds code, so it goes in the user's own folder."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
