import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp
from PIL import Image

from jaxsgd import trees
from jaxsgd.config.settings import Settings
from jaxsgd.data.sources import read_dataset
from jaxsgd.training.planning import make_plan
from tests.support.running import assert_close
from tests.support.training import TINY, train, untimed


@pytest.mark.parametrize("scheme", ["fedavg(every=4)", "scaffold(every=4)"])
def test_sampled_clients_give_one_result_on_any_devices_and_learn(scheme, tmp_path):
    settings = {"scheme": scheme, "clients": 21, "partition": "shards(2)", "optimizer": "sgd"}
    runs = [
        train(tmp_path / str(n), **settings, steps=200, eval_every=100, devices=n) for n in (1, 2)
    ]
    assert_close(*(untimed(run.metrics) for run in runs), 1e-4)
    assert runs[0].metrics[-1]["test_accuracy"] > 0.7, "four clients alone hold too few classes"
    assert Image.open(tmp_path / "1/partition.png").size == (1000, 400)


def test_clients_cost_fedavg_no_state():
    def sizes(clients):
        plan = make_plan(Settings(**{**TINY, "scheme": "fedavg(2)"}, clients=clients))
        return trees.nbytes(plan.program.first_shapes(*plan.origin)), plan.supply().nbytes

    assert sizes(1400) == sizes(5)


def test_the_schedule_runs_on_across_rounds(tmp_path):
    optimizer = {"optimizer": "adam", "learning_rate": 0.01, "schedule": "piecewise({2/3: 0})"}
    losses = [row["test_loss"] for row in train(tmp_path, scheme="fedavg(2)", **optimizer).metrics]
    assert losses[0] != losses[1] == losses[2]


def test_clients_need_a_scheme_that_samples(tmp_path):
    with pytest.raises(ValueError, match="clients=9 needs a scheme that samples"):
        train(tmp_path, clients=9)
    with pytest.raises(ValueError, match="clients must be a whole number from 4"):
        train(tmp_path, clients=2, scheme="fedavg(2)")


def test_each_workers_own_accuracy(tmp_path):
    model, rows = train(tmp_path, scheme="local", partition="dirichlet(0.1)", eval_workers=True)
    stack, test = (
        ocp.load(tmp_path / "checkpoints/12/workers_0-3")["params"],
        read_dataset("digits").test,
    )
    logits = jax.vmap(lambda params: model.network.infer({"params": params}, test.inputs))(stack)
    accuracies = np.array(logits.argmax(-1) == test.targets).mean(1)
    found = rows[-1]["worker_accuracy_mean"], rows[-1]["worker_accuracy_worst"]
    assert found == pytest.approx((accuracies.mean(), accuracies.min()))
