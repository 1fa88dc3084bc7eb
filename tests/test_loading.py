import json
import shutil
from pathlib import Path

import pytest

import jaxsgd
from jaxsgd.data.sources import read_dataset
from tests.support.running import assert_close
from tests.support.training import Noisy, train, untimed

STORED = sorted((Path(__file__).parent / "stored_runs").iterdir())


def accuracy(model):
    test = read_dataset("digits").test
    return (model.predict(test.inputs) == test.targets).mean()


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_run_of_each_format_opens_and_resumes(stored, tmp_path, capsys):
    """Never change these folders: users have ones like them. Add one for a new format."""
    workdir = shutil.copytree(stored, tmp_path / "run")
    config, metrics, model = jaxsgd.load(workdir)
    assert accuracy(model) == pytest.approx(metrics[-1]["test_accuracy"])
    resumed = jaxsgd.train(config, workdir)
    assert "Resuming after step 8" in capsys.readouterr().out
    assert resumed.metrics[: len(metrics)] == metrics
    fresh = jaxsgd.train(config, tmp_path / "fresh")
    assert_close(untimed(resumed.metrics), untimed(fresh.metrics), 1e-4)


def test_a_newer_format_is_refused(tmp_path):
    record = json.loads((STORED[-1] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**record, "format_version": 999}))
    for attempt in (jaxsgd.load, train):
        with pytest.raises(ValueError, match=r"format version 999.*upgrade jaxsgd"):
            attempt(tmp_path)


def test_a_model_of_ones_own_is_passed_in(tmp_path):
    rows = train(tmp_path, model=Noisy(), image_size=10).metrics
    with pytest.raises(ValueError, match=r"load\(workdir, model=\.\.\.\)"):
        jaxsgd.load(tmp_path)
    model = jaxsgd.load(tmp_path, model=Noisy()).model
    assert accuracy(model) == pytest.approx(rows[-1]["test_accuracy"])
    with pytest.raises(ValueError, match=r"takes a batch of shape \(n, 8, 8, 1\)"):
        model(read_dataset("digits").test.inputs[0, :, :, 0])


def test_stored_text_is_not_run(tmp_path):
    record = json.loads((STORED[-1] / "config.json").read_text())
    record["settings"]["model"] = f"open({str(tmp_path / 'written')!r}, 'w')"
    (tmp_path / "config.json").write_text(json.dumps(record))
    with pytest.raises(ValueError, match="model of your own"):
        jaxsgd.load(tmp_path)
    assert not (tmp_path / "written").exists()
