"""Each scheme again, as a float64 NumPy loop over a matrix with a row for each worker."""

import numpy as np

from tests.support.running import flat

RATE, MOMENTUM = 0.05, 0.9


class Simulation:
    """Parameters x, momentum m and step t. A rule advances them, and keeps its own attributes."""

    def __init__(self, problem):
        self.a, self.b, self.n = flat(problem.a), flat(problem.b), problem.workers
        self.x = np.repeat(flat({k: v[None] for k, v in problem.start.items()}), self.n, axis=0)
        self.m, self.t, self.start = np.zeros_like(self.x), 0, self.x[0].copy()
        self.shapes = [problem.start[name].shape for name in sorted(problem.start)]
        ends = np.cumsum([int(np.prod(shape)) for shape in self.shapes])
        self.leaves = [slice(*span) for span in zip([0, *ends], ends, strict=False)]
        self.memory, self.result = {}, None

    def kept(self, name, first=0.0):
        """State of the scheme, shaped like x, to change in place."""
        return self.memory.setdefault(name, np.zeros_like(self.x) + first)

    def gradient(self):
        return self.a * (self.x - self.b)

    def update(self, gradient=None):
        self.m = MOMENTUM * self.m + (self.gradient() if gradient is None else gradient)
        return -RATE * self.m

    def run(self, rule, steps):
        for self.t in range(1, steps + 1):  # noqa: B020
            rule(self)
        return self


def mean(rows):
    return np.broadcast_to(rows.mean(0), rows.shape).copy()


def circulant(*offsets):
    return lambda x, r: np.mean([np.roll(x, -k, axis=0) for k in offsets], axis=0)


ring = circulant(-1, 0, 1)


def complete(x, r):
    return mean(x)


def rotating_leader(x, r):
    return (x + x[r % len(x)]) / 2


def rotating_pair(x, r):
    a, b = 2 * r % len(x), (2 * r + 1) % len(x)
    pair = x[a] + x[b]
    return np.array([pair / 2 if i in (a, b) else (x[i] + pair) / 3 for i in range(len(x))])


def local(s):
    s.x = s.x + s.update()


def mixing(mix, every=1, momentum=False):
    """A rule that only mixes."""

    def rule(s):
        if s.t % every == 0:
            s.x = mix(s.x, s.t // every - 1)
            s.m = mix(s.m, s.t // every - 1) if momentum else s.m

    return rule


def around(before=(), after=()):
    def rule(s):
        update = s.update()
        for mix in before:
            mix(s)
        s.x = s.x + update
        for mix in after:
            mix(s)

    return rule


def gossip(*arguments, **options):
    return around(after=[mixing(*arguments, **options)])


def allreduce(s):
    s.x = s.x + s.update(mean(s.gradient()))


def local_sgd(every, momentum=True, start=0):
    return lambda s: (allreduce if s.t <= start else gossip(complete, every, momentum))(s)
