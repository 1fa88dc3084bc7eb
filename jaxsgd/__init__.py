"""Communication-efficient SGD in JAX: a library of averaging schemes, and a trainer for them."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxsgd import trees
from jaxsgd.compressors.adaptive_threshold import adaptive_threshold
from jaxsgd.compressors.base import Compressor
from jaxsgd.compressors.cast import cast
from jaxsgd.compressors.powersgd import powersgd
from jaxsgd.compressors.quantize import quantize
from jaxsgd.compressors.random_k import random_k
from jaxsgd.compressors.sign import sign
from jaxsgd.compressors.sparse import threshold, top_k
from jaxsgd.data.partitions import Partition, contiguous, dirichlet, full, iid, shards
from jaxsgd.distribute import distribute
from jaxsgd.errors import RunError, UsageError
from jaxsgd.placement import replicate, spread
from jaxsgd.schemes.allreduce import allreduce
from jaxsgd.schemes.base import Replica, Scheme
from jaxsgd.schemes.chain import chain
from jaxsgd.schemes.choco import choco
from jaxsgd.schemes.demo import demo
from jaxsgd.schemes.diloco import diloco
from jaxsgd.schemes.elastic import elastic
from jaxsgd.schemes.exact_diffusion import exact_diffusion
from jaxsgd.schemes.fedavg import fedavg
from jaxsgd.schemes.gossip import gossip
from jaxsgd.schemes.gradient_tracking import gradient_tracking
from jaxsgd.schemes.group_powersgd import group_powersgd
from jaxsgd.schemes.local import local
from jaxsgd.schemes.local_sgd import local_sgd
from jaxsgd.schemes.parameter_server import parameter_server
from jaxsgd.schemes.partial_average import partial_average
from jaxsgd.schemes.push_sum import push_sum
from jaxsgd.schemes.quasi_global import quasi_global
from jaxsgd.schemes.relay import relay
from jaxsgd.schemes.scaffold import scaffold
from jaxsgd.schemes.share_updates import share_updates
from jaxsgd.schemes.slowmo import slowmo
from jaxsgd.schemes.sparta import sparta
from jaxsgd.topologies.base import Topology, spectral_gap
from jaxsgd.topologies.central import complete, rotating_leader, rotating_pair
from jaxsgd.topologies.circulant import circulant, exponential, one_peer, ring
from jaxsgd.topologies.graphs import from_graph, from_matrix, star, torus
from jaxsgd.topologies.random import lossy, random_matching
from jaxsgd.traffic import bytes_sent, payload_bytes
from jaxsgd.training.schedules import constant, cosine, piecewise
from jaxsgd.workers import Workers

if TYPE_CHECKING:
    from jaxsgd.config import default_config
    from jaxsgd.config_files import read_config
    from jaxsgd.data.arrays import from_arrays
    from jaxsgd.hosts.connecting import connect
    from jaxsgd.loading import load
    from jaxsgd.models.alexnet import alexnet
    from jaxsgd.models.cnn import cnn
    from jaxsgd.models.mlp import mlp
    from jaxsgd.models.resnet import resnet18, resnet20, resnet50
    from jaxsgd.models.transformer import transformer
    from jaxsgd.models.xception import xception
    from jaxsgd.registry import register
    from jaxsgd.reports.report import report
    from jaxsgd.study import compare
    from jaxsgd.synflow import synflow_score
    from jaxsgd.training.loop import train

__version__ = "0.1.0"

# Imported on first use, so that the library needs neither Flax nor Orbax.
_LAZY = {
    "alexnet": "models.alexnet",
    "cnn": "models.cnn",
    "compare": "study",
    "connect": "hosts.connecting",
    "default_config": "config",
    "from_arrays": "data.arrays",
    "load": "loading",
    "mlp": "models.mlp",
    "read_config": "config_files",
    "register": "registry",
    "report": "reports.report",
    "resnet18": "models.resnet",
    "resnet20": "models.resnet",
    "resnet50": "models.resnet",
    "synflow_score": "synflow",
    "train": "training.loop",
    "transformer": "models.transformer",
    "xception": "models.xception",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("jaxsgd.testing")
    if name not in _LAZY:
        raise AttributeError(f"module 'jaxsgd' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxsgd.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_LAZY])
