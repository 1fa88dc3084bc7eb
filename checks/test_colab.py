"""The notebook, unedited, in environments with Colab's versions. It needs Python 3.13 and PyPI.

The GPU's plugin and libraries are there by name only, so pip treats them as it would on Colab.
"""

import os
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager

ROOT = Path(__file__).parents[1]
SHARED = """
absl-py==2.0.0 flax==0.11.2 ipykernel==6.17.1 ipython==7.34.0 ipywidgets==7.7.1 matplotlib==3.10.0
numpy==2.1.3 optax==0.2.8 pillow==11.3.0 pip psutil==5.9.5 scikit-learn==1.6.1 scipy==1.16.3
"""
LIBRARIES = """
cublas-cu12==12.9.2.10 cuda-cupti-cu12==12.9.79 cuda-nvcc-cu12==12.9.86 cuda-nvrtc-cu12==12.9.86
cuda-runtime-cu12==12.9.79 cudnn-cu12==9.27.0.42 cufft-cu12==11.4.1.4 cusolver-cu12==11.7.5.82
cusparse-cu12==12.5.10.65 nccl-cu12==2.32.3 nvjitlink-cu12==12.9.86 nvshmem-cu12==3.4.5
"""


def by_name_only(site, requirement):
    name, version = requirement.split("==")
    folder = site / f"{name.replace('-', '_')}-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (folder / "RECORD").write_text(f"{folder.name}/METADATA,,\n{folder.name}/RECORD,,\n")


@pytest.mark.parametrize(
    ("jax", "cuda", "orbax", "expected"),
    [("0.7.2", 12, "0.12.4", "0.10.2"), ("0.11.1", 13, "0.12.8", "0.11.1")],
)
def test_the_notebook_installs_and_runs(jax, cuda, orbax, expected, tmp_path, monkeypatch):
    for name in ("PIP_CONSTRAINT", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PIP_NO_COMPILE", "false")  # pip reads this one backwards
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAXSGD_CACHE", str(tmp_path / "cache"))
    python = tmp_path / "colab/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", python.parents[1]], check=True)
    pins = [*SHARED.split(), f"jax=={jax}", f"jaxlib=={jax}", f"orbax-checkpoint=={orbax}"]
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "--python", python, "install", *pins], check=True)
    site = next(tmp_path.glob("colab/lib/python3.13/site-packages"))
    plugins = [f"jax-cuda{cuda}-{part}=={jax}" for part in ("plugin", "pjrt")]
    for requirement in [*plugins, *(f"nvidia-{library}" for library in LIBRARIES.split())]:
        by_name_only(site, requirement)
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path / "upload", ROOT], check=True)

    notebook = nbformat.read(ROOT / "examples/colab.ipynb", as_version=4)
    # Colab has imported these before the first cell. The user types the answer.
    wheel = next(tmp_path.glob("upload/*.whl"))
    start = f"import matplotlib.pyplot, numpy\ninput = lambda prompt: {os.fspath(wheel)!r}"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(start))
    kernels = AsyncKernelManager()
    kernels._kernel_spec = KernelSpec(
        argv=[str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    )
    place = {"metadata": {"path": tmp_path}}
    nbclient.NotebookClient(notebook, kernels, timeout=900, resources=place).execute(
        cleanup_kc=True
    )

    def versions(name):
        return [folder.stem.split("-")[1] for folder in site.glob(f"{name}-*.dist-info")]

    for name in ("jax", "jaxlib", f"jax_cuda{cuda}_plugin", f"jax_cuda{cuda}_pjrt"):
        assert versions(name) == [expected]
    assert versions("numpy") == ["2.1.3"]
    assert len(list(tmp_path.glob("runs/*/curves.png"))) == 3
