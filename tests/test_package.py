"""What the package exports, what it imports, and the private names of JAX that it rests on."""

import inspect
import os
import pkgutil
import re
import subprocess
import sys

import pytest

import jaxsgd
from jaxsgd.config import names
from tests.support.processes import ROOT

# Each name that `hosts/private.py` uses, and the arguments that it passes by keyword.
PRIVATE = {
    "jax._src.distributed:global_state.client": [],
    "jax._src.distributed:global_state.num_processes": [],
    "jax._src.distributed:global_state.process_id": [],
    "jax._src.distributed:global_state.coordinator_address": [],
    "jax._src.xla_bridge:make_cpu_client": ["collectives"],
    "jax._src.xla_bridge:register_backend_factory": ["fail_quietly"],
    "jaxlib._jax:make_gloo_tcp_collectives": [],
    "jaxlib._jax:DistributedRuntimeClient.key_value_set": [],
    "jaxlib._jax:DistributedRuntimeClient.blocking_key_value_get": [],
}


@pytest.mark.parametrize("name", PRIVATE)
def test_jax_still_has_this_private_name_of_hosts_private(name):
    found = pkgutil.resolve_name(name)
    for keyword in PRIVATE[name]:
        assert keyword in inspect.signature(found).parameters


def test_only_one_module_imports_private_names():
    pattern = re.compile(r"^\s*(from|import) (jax\._src|jaxlib)", re.M)
    files = [
        file for file in ROOT.glob("jaxsgd/**/*.py") if pattern.search(file.read_text("utf-8"))
    ]
    assert files == [ROOT / "jaxsgd/hosts/private.py"]


def test_the_library_sets_no_flags_and_one_host_needs_no_private_name(tmp_path):
    code = f"""
import os, sys, jaxsgd
jaxsgd.spread(abs, 4), jaxsgd.testing
assert "XLA_FLAGS" not in os.environ
assert not [name for name in sys.modules if name.startswith(("jaxsgd.hosts", "flax", "orbax"))]
jaxsgd.train({{"steps": 1, "model": "mlp(())"}}, {str(tmp_path)!r})
assert "jaxsgd.hosts.private" not in sys.modules
"""
    environment = {key: value for key, value in os.environ.items() if key != "XLA_FLAGS"}
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=ROOT, check=True)


def test_every_name_of_ours_that_text_can_call_is_exported():
    ours = {n: x for n, x in names.built_in().items() if x.__module__.startswith("jaxsgd")}
    assert ours == {name: getattr(jaxsgd, name) for name in jaxsgd.__all__ if name in ours}
