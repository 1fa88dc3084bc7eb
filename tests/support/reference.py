"""Each scheme again, as a float64 NumPy loop over a matrix with a row for each worker."""

import jax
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
        self.memory, self.result, self.rounded = {}, None, lambda total: total

    def kept(self, name, first=0.0):
        """State of the scheme, shaped like x, to change in place."""
        return self.memory.setdefault(name, np.zeros_like(self.x) + first)

    def key(self, step):
        """Random draws are the one thing that these loops take from JAX."""
        return jax.random.fold_in(jax.random.key(0), step)

    def gradient(self):
        return self.a * (self.x - self.b)

    def update(self, gradient=None):
        self.m = MOMENTUM * self.m + (self.gradient() if gradient is None else gradient)
        return -RATE * self.m

    def ends(self, every):
        """Whether a round of `every` steps ends now: in its time, or because the run is closed."""
        return self.t % every == 0 or self.t == self.closed_after

    def run(self, rule, steps, close=False):
        self.closed_after = steps if close else None
        for self.t in range(1, steps + 1):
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


def mixing(mix, every=1, momentum=False, closes=False):
    """A rule that only mixes."""

    def rule(s):
        if s.ends(every) if closes else s.t % every == 0:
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
    return lambda s: (allreduce if s.t <= start else gossip(complete, every, momentum, True))(s)


# A compressor here maps the simulation and the rows v_i to the rows q_i.


def cast(dtype):
    def compress(s, v):
        s.rounded = lambda total: total.astype(np.float32).astype(dtype).astype(np.float64)
        return v.astype(np.float32).astype(dtype).astype(np.float64)

    return compress


def top_k(fraction, least=0):
    def compress(s, v):
        ranks = np.argsort(np.argsort(-abs(v), axis=1, kind="stable"), axis=1)
        return np.where((ranks < np.ceil(fraction * v.shape[1])) & (abs(v) >= least), v, 0)

    return compress


def adaptive_threshold(initial, capacity=1.0):
    def compress(s, v):
        theta = s.memory.get("theta", np.full((len(v), 1), initial))
        q = theta * np.sign(top_k(capacity, theta)(s, v))
        density = (abs(v) >= theta).mean(1, keepdims=True)
        s.memory["theta"] = theta * (2 ** (1 / 20)) ** (1 * (density > 1e-2) - (density < 1e-4))
        s.memory["bound"] = 5 * theta if s.t % 5 == 0 else np.inf
        return q

    return compress


def powersgd(rank, name="Q", groups=lambda s: np.zeros(s.n)):
    def compress(s, v):
        matrices = [
            (leaf, shape[-1])
            for leaf, shape in zip(s.leaves, s.shapes, strict=True)
            if len(shape) > 1 and 2 * rank * (np.prod(shape[:-1]) + shape[-1]) < np.prod(shape)
        ]
        key = s.key(0) if name == "Q" else jax.random.fold_in(s.key(0), 1)
        draws = iter(np.asarray(jax.random.normal(key, (sum(m * rank for _, m in matrices),))))
        q, member = v.copy(), groups(s)[: len(v)]
        for leaf, m in matrices:
            first = np.fromiter(draws, float, m * rank).reshape(m, rank)
            factors = s.memory.setdefault((name, leaf.start), np.array([first] * len(v)))
            for group in set(member):
                rows = member == group
                matrix = v[rows, leaf].reshape(rows.sum(), -1, m)
                p, r = np.linalg.qr((matrix @ factors[rows]).sum(0))
                p = p * np.where(np.diag(r) < 0, -1, 1)
                own = matrix.transpose(0, 2, 1) @ p
                factors[rows] = own.mean(0)
                q[rows, leaf] = (p @ own.transpose(0, 2, 1)).reshape(rows.sum(), -1)
        return q

    return compress


def with_feedback(compress):
    def send(s, values):
        v = values + s.memory.get("e", 0)
        q = compress(s, v)
        bound = s.memory.get("bound", np.inf)
        s.memory["e"] = np.clip(v - q, -bound, bound)
        return q

    return send


def median(rows):
    return np.broadcast_to(np.median(rows, axis=0), rows.shape)


def trimmed(rows):
    middle = np.sort(rows, axis=0)[1:-1] if len(rows) > 2 else rows
    return np.broadcast_to(middle.mean(0), rows.shape)


def compressed_allreduce(send, average=mean):
    def rule(s):
        q = send(s, s.gradient())
        s.x = s.x + s.update(s.rounded(average(q)))

    return rule


def compressed_local_sgd(every, start, send):
    def rule(s):
        (allreduce if s.t <= start else local)(s)
        z = s.kept("z", s.start)
        if s.t <= start:
            z[:] = s.x
        elif s.ends(every):
            z -= mean(send(s, z - s.x))
            s.x = z.copy()

    return rule


def compressed_elastic(every, send):
    def rule(s):
        local(s)
        z = s.kept("z", s.start)
        if s.ends(every):
            offset = s.x - z
            s.x = s.x - 0.9 / s.n * offset
            z += 0.9 * mean(send(s, offset))
        s.result = z[0]

    return rule


def rounds(every, send, average=mean, control=None):
    """FedAvg, or with a compressor for the controls, SCAFFOLD."""

    def rule(s):
        z, c, c_i, total = s.kept("z", s.start), s.kept("c"), s.kept("c_i"), s.kept("total")
        total += s.gradient()
        s.x = s.x + s.update(s.gradient() - c_i + c)
        if s.ends(every):
            z -= average(send(s, z - s.x))
            if control:
                q = control(s, total / ((s.t - 1) % every + 1) - c_i)
                c_i += q
                c += mean(q)
            s.x, s.m, total[:] = z.copy(), 0 * s.m, 0
        s.result = z[0]

    return rule


def share_updates(send=lambda s, v: v, scale=1, sum_first=False):
    def rule(s):
        u = s.update()
        q = send(s, u.sum(0, keepdims=True) if sum_first else u)
        s.x = s.x + scale * len(q) * s.rounded(q.mean(0))

    return rule


def partial_average(*buckets):
    def rule(s):
        local(s)
        for leaf in buckets[(s.t - 1) % len(buckets)]:
            s.x[:, s.leaves[leaf]] = mean(s.x[:, s.leaves[leaf]])

    return rule


def parameter_server(every=1, pull=True, periods=None, compress=lambda s, v: v):
    def rule(s):
        period = np.array(periods or [1] * s.n)
        z, base = s.kept("z", s.start), s.kept("base", s.start)
        x, m, idle = s.x, s.m, s.t % period != 0
        local(s)
        s.x[idle], s.m[idle] = x[idle], m[idle]

        def push(pushers):
            v = s.x - base + s.kept("e")
            q = compress(s, v)
            s.kept("e")[pushers] = (v - q)[pushers]
            z[:] += q[pushers].sum(0) / s.n
            if pull:
                s.x[pushers] = z[pushers]
            base[pushers], s.result = s.x[pushers], z[0]

        push(s.t % (every * period) == 0)
        if s.t == s.closed_after:
            push((s.x != base).any(1))

    return rule


def group_powersgd(rank, groups, start, sync_every, sync="exact"):
    def members(s):
        places = np.asarray(jax.random.permutation(s.key(s.t), s.n))
        return places * groups // s.n * (s.t > start)

    def rule(s):
        q, member = with_feedback(powersgd(rank, groups=members))(s, s.gradient()), members(s)
        s.x = s.x + s.update(np.array([q[member == group].mean(0) for group in member]))
        anchor = s.kept("anchor", s.start)
        if s.t == start:
            anchor[:] = s.x
        if s.t > start and s.t % sync_every == 0:
            own = s.x - anchor if sync == "exact" else powersgd(rank, "sync")(s, s.x - anchor)
            s.x = s.x + mean(own) - own
            anchor += mean(own)

    return rule
