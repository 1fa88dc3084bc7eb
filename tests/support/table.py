"""Every scheme, with its reference. A new scheme adds a row, and gets the contract tests."""

from tests.support import reference as ref

SCHEMES = {
    "local()": ref.local,
    "allreduce()": ref.allreduce,
    "local_sgd(every=3)": ref.local_sgd(3),
    "local_sgd(every=2, momentum=False, start=3)": ref.local_sgd(2, False, 3),
    "gossip(ring())": ref.gossip(ref.ring),
    "gossip(circulant((0, 1, 1, 4)), every=2, momentum=True)": ref.gossip(
        ref.circulant(0, 1, 1, 4), 2, True
    ),
    "gossip(complete(), momentum=True, order='before')": ref.around(
        before=[ref.mixing(ref.complete, momentum=True)]
    ),
    "gossip(rotating_leader(), every=2)": ref.gossip(ref.rotating_leader, 2),
    "gossip(rotating_pair())": ref.gossip(ref.rotating_pair),
    "chain(gossip(circulant((-2, 0, 2)), order='before'), gossip(rotating_leader()), "
    "local_sgd(every=4))": ref.around(
        before=[ref.mixing(ref.circulant(-2, 0, 2))],
        after=[ref.mixing(ref.rotating_leader), ref.mixing(ref.complete, 4, True)],
    ),
}
