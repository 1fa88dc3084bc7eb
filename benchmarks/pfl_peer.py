"""FedAvg in pfl-research: 100 clients, 10 a round, batches of 10. Prints samples a second.

python pfl_peer.py DATA.npz ROUNDS

Nothing is evaluated. This file needs only PyTorch and pfl 0.6.
"""

import sys
import time

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.model.pytorch import PyTorchModel
from torch_peer import build


def main() -> None:
    arrays, rounds = np.load(sys.argv[1]), int(sys.argv[2])
    images = torch.tensor(arrays["x_train"] / 128 - 1, dtype=torch.float32).flatten(1)
    shares = zip(images.chunk(100), torch.tensor(arrays["y_train"]).chunk(100), strict=True)
    clients = {number: list(share) for number, share in enumerate(shares)}
    data = FederatedDataset.from_slices(clients, get_user_sampler("minimize_reuse", list(clients)))

    net = build("mlp", 1, 28)
    net.loss = lambda x, y: torch.nn.functional.cross_entropy(net(x), y)
    net.metrics = lambda x, y: {}
    model = PyTorchModel(net, torch.optim.SGD, torch.optim.SGD(net.parameters(), 1.0))
    for count in (1, rounds):  # the first round warms up
        started = time.perf_counter()
        FederatedAveraging().run(
            NNAlgorithmParams(count, 10**9, train_cohort_size=10, val_cohort_size=0),
            SimulatedBackend(data, None),
            model,
            NNTrainHyperParams(local_num_epochs=1, local_learning_rate=0.1, local_batch_size=10),
            NNEvalHyperParams(local_batch_size=None),
            send_metrics_to_platform=False,
        )
    print(rounds * len(images) / 10 / (time.perf_counter() - started))


if __name__ == "__main__":
    main()
