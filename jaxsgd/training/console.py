"""What a run tells the person who watches it."""

import sys
import time
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from jaxsgd import trees
from jaxsgd.hosts import cluster
from jaxsgd.metrics import Row, format_score, score_name, training_seconds
from jaxsgd.training.plan import Plan
from jaxsgd.trees import Tree
from jaxsgd.units import format_bytes, format_count, format_duration

_QUIET_SECONDS = 30  # the longest silence when there is no progress bar


class Console:
    """A progress bar on a terminal or in a notebook, and plain lines anywhere else."""

    def __init__(self, plan: Plan, workdir: Path) -> None:
        self._plan, self._workdir = plan, workdir
        self._bar: Any = None
        self._started = self._spoke = time.monotonic()
        self._first_step = 0

    def say(self, line: str) -> None:
        self._spoke = time.monotonic()
        if cluster.index() != 0:
            return
        if self._bar is None:
            print(line, flush=True)
        else:
            self._bar.write(line, file=sys.stdout)

    def introduce(self, variables: Tree) -> None:
        """`variables` are those of a stack of workers."""
        plan, data, written = self._plan, self._plan.dataset, self._plan.written
        parameters = trees.size(variables["params"]) // plan.settings.workers
        shape = " and ".join("x".join(map(str, shape)) or "1" for shape in plan.network.shapes)
        classes = f", in {len(data.classes)} classes" if data.classes and not data.is_text else ""
        fresh = [name for name in trees.named(variables) if name not in plan.weights]
        exceptions = f", except {', '.join(fresh)}" if fresh else ""
        start = f"; from init_from{exceptions}" if plan.weights else ""
        kind = plan.sharding.mesh.devices[0].device_kind
        hosts = f", in {cluster.count()} processes" if cluster.count() > 1 else ""
        self.say(
            f"Devices  {plan.devices} x {kind}{hosts}\n"
            f"Workers  {plan.settings.workers}, with batches of {plan.settings.batch_size}, "
            f"on {written['scheme']}\n"
            f"Data     {written['dataset']}: {data.train.size:,} training and {data.test.size:,} "
            f"{plan.held_out} examples of {shape}{classes}\n"
            f"Model    {written['model']}, {parameters:,} parameters{start}\n"
            f"Plan     {format_count(plan.steps, 'step')} "
            f"({plan.steps / plan.steps_per_epoch:,.1f} epochs), in {self._workdir}\nCompiling"
        )

    def start(self, step: int) -> None:
        self._started, self._first_step = time.monotonic(), step
        watched = sys.stdout and (sys.stdout.isatty() or "ipykernel" in sys.modules)
        if cluster.index() == 0 and watched:
            layout = "{percentage:3.0f}% {bar} step {n:,}/{total:,}, {remaining} left"
            self._bar = tqdm(
                initial=step,
                total=self._plan.steps,
                file=sys.stdout,
                bar_format=layout,
                smoothing=0,
                leave=False,
                dynamic_ncols=True,
            )

    def progress(self, step: int) -> None:
        if self._bar is not None:
            self._bar.update(step - self._bar.n)
        elif time.monotonic() - self._spoke > _QUIET_SECONDS:
            self.say(f"{self._position(step)}{self._time_left(step)}")

    def row(self, row: Row) -> None:
        loss = "  none" if row["train_loss"] is None else f"{row['train_loss']:.4f}"
        self.say(
            f"{self._position(row['step'])}  train loss {loss}  "
            f"{' '.join(_score(row))}  sent {format_bytes(row['bytes_sent']):>7}"
            + (self._time_left(row["step"]) if self._bar is None else "")
        )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def conclude(self, rows: list[Row], earlier: bool, is_closed: bool) -> None:
        last, samples = rows[-1], self._plan.samples_per_step
        if earlier:
            self.say(f"The run in {self._workdir} is already finished.")
        if last.get("stopped"):
            self.say(f"Its callback stopped the run after {self._position(last['step'])}.")
        if not is_closed and self._plan.stepper.scheme.owns("result"):
            self.say(
                "An earlier jaxsgd stored it, which left out any steps after the last whole round; "
                "give another workdir to train it with them."
            )
        name, value = _score(last)
        speed = last["step"] * samples / training_seconds(rows, samples)[-1]
        held_out = [key for key in last if key.startswith(self._plan.held_out)]
        others = [key for key in held_out if key != score_name(last)]
        details = ", ".join(f"{key.partition('_')[2]} {last[key]:.4f}" for key in others)
        self.say(
            f"{name.capitalize():<14} {value.strip()}{f' ({details})' if details else ''}\n"
            f"Bytes sent     {format_bytes(last['bytes_sent'])} for each worker\n"
            f"Speed          {speed:,.0f} samples a second; "
            f"{format_duration(last['elapsed'])} in all\n"
            f"Files          {self._workdir}"
        )

    def _position(self, step: int) -> str:
        total = f"{self._plan.steps:,}"
        return f"step {step:>{len(total)},}/{total}"

    def _time_left(self, step: int) -> str:
        pace = (time.monotonic() - self._started) / max(step - self._first_step, 1)
        steps = self._plan.steps - step
        return f"  {format_duration(pace * steps)} left" if steps else ""


class BriefConsole(Console):
    """For the runs of a study, which shows their progress and sums them up itself."""

    def introduce(self, variables: Tree) -> None:
        pass

    def row(self, row: Row) -> None:
        pass

    def conclude(self, rows: list[Row], earlier: bool, is_closed: bool) -> None:
        pass


def _score(row: Row) -> tuple[str, str]:
    name = score_name(row)
    return name.replace("_", " "), format_score(row[name], name).rjust(6)
