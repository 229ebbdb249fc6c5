import pytest

from anf_jax.config.files import shipped_configs
from anf_jax.main import main
from anf_jax.training.checkpoints import Checkpoints
from tests.support import miniature_flags, results, write_parquet_folder

QUICK = ("resnet20_anf_best",)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in shipped_configs()],
)
def test_a_shipped_config_learns_in_miniature(name, tmp_path):
    """The class's channel is brighter by five times the training radius, so the loss must fall."""
    flags = miniature_flags(write_parquet_folder(tmp_path / "data", side=16))
    fields = {"train.epochs": 6, "data.train_samples": 64, "data.crop_padding": 0}
    fields |= {"eval.attacks": "fgsm", "eval.checkpoint": "last", "eval.mpsnr_attack": ""}
    flags += [f"--config.{field}={value}" for field, value in fields.items()]
    assert main([f"--config={name}", f"--workdir={tmp_path}", *flags]) == 0
    stored = results(tmp_path)
    assert {record["total"] for record in stored["attacks"] + stored["oracles"]} == {4}
    first, *_, last = Checkpoints(tmp_path / "checkpoints").history()
    assert last["loss"] < min(first["loss"], 1.0)  # Guessing among three classes gives 1.1.
