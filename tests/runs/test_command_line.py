import re
import tomllib

import jax
import pytest
from packaging.requirements import Requirement

from anf_jax.config import default_config
from anf_jax.config.parsing import flatten
from anf_jax.main import main
from anf_jax.radii import format_radius, parse_threats
from tests.support import ROOT, flags_of, tiny_config


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.train.epoch=3", "Did you mean 'train.epochs'"),
        ("--epochs=3", "Did you mean --config.train.epochs?"),
        ("--wokrdir=a", "Did you mean --workdir?"),
        ("anf3", "--help lists"),
        ("--plan", "is for --mode=table or sweep"),
        ("--job=0", "is for --mode=table or sweep"),
        ("--fast", "write --config.eval.attacks=fast"),
        ("--mode=evaluate", "Did you mean 'eval'"),
        ("--config=resnet20_afn", "Did you mean 'resnet20_anf'"),
        ("--config=nowhere/resnet20_anf.py", "no config file"),
        ("--config=resnet20_anf:long", "Unknown variant"),
        ("--config.train.epochs=1.5", "a whole number"),
        ("--config.train.epochs", "needs a value"),
        ("--config.train.epochs=0", "above 0"),
        ("--config.train.learning_rate=nan", "out of range"),
        ("--config.train.objective=adverserial", "Did you mean 'adversarial'"),
        ("--config.train.eps=8", "Did you mean 8/255"),
        ("--config.train.batch_size=128", "exceeds the 64 training images"),
        ("--config.eval.eps=1/255,8", "Did you mean 8/255"),
        ("--config.eval.eps=1/0", "not a number"),
        ("--config.eval.attacks=pgd,fgms", "Did you mean 'fgsm'"),
        ("--config.eval.defense=cca", "Unknown defense"),
        ("--config.masking.k=16", "all 16 features"),
        ("--config.model.first_layer.kernel=15", "needs 13 pixels"),
        ("--config.model.mean=0.5,0.5", "each of the 3 channels"),
        ("--config.model.weights=README.md", "not a readable safetensors"),
        ("--config.data.source=nowhere", "does not exist"),
        ("--config.data.validation_samples=76", "leaves none"),
        ("--config.model.backbone=wrn20_2", "a depth of 10, 16"),
        ("--config.model.backbone=vgg16", "too small for the pool"),
        ("--config.model.blocks=1,1,1,1", "has 3 stages"),
        ("--config.model.strides=1,0,2", "above 0"),
        ("--config.train.accumulation=3", "such as 18"),
        ("--config.data.classes=nowhere.txt", "Cannot read data.classes"),
        ("--processes=2", "need a --coordinator"),
        ("--mode=eval", "holds no run"),
        ("--config.analysis.figures=spectrum", "Did you mean 'spectra'"),
        ("--config.analysis.surface_points=4", "must be odd"),
        ("--mode=sweep", "Say what to sweep"),
        ("--mode=table", "Name the table"),
        ("--mode=export", "holds no run"),
        ("--config.eval.norm=l2", "eval.eps has no L2 radius"),
        ("--config.train.norm=l2", "train.eps has no L2 radius"),
        ("--config.model.first_layer.stride=1000", "below 128"),
        ("--config.model.first_layer.stride=100", "needs 100 pixels"),
        ("--config.model.width=1000000", "out of range"),
        ("--config.model.width=8000", "Lower model.width"),
        ("--config.eval.batch_size=1000000000", "out of range"),
        ("--config.model.mean=125,123,114", "out of range"),
        ("--config.model.std=58,57,57", "out of range"),
        ("--config.model.mean=nan", "out of range"),
        ("--workdir=gs://bucket/run", "not on a file system"),
    ],
)
def test_bad_input_gets_one_message_before_any_work(flag, message, data, tmp_path, capsys):
    assert main([*flags_of(tiny_config(data)), f"--workdir={tmp_path}", flag]) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert not (tmp_path / "config.json").exists()


def test_a_batch_that_devices_cannot_share(data, tmp_path, capsys, monkeypatch):
    three = 3 * jax.devices()[:1]
    monkeypatch.setenv("ANF_JAX_PLATFORM", "accelerator")
    monkeypatch.setattr(jax, "devices", lambda: three)
    assert main([*flags_of(tiny_config(data)), f"--workdir={tmp_path}"]) == 2
    assert "such as 18" in capsys.readouterr().err


def test_help_does_not_import_jax(python):
    done = python("-X", "importtime", "-m", "anf_jax.main", "--help")
    assert "--mode=report" in done.stdout and done.stdout.count("\n") < 40
    assert not re.search(r"\| +jax$", done.stderr, re.MULTILINE)


def test_radii():
    assert dict(parse_threats("8/255, l2:0.5", "Linf")) == {"linf": 8 / 255, "l2": 0.5}
    assert [eps for _, eps in parse_threats([8 / 255, 0.03, "1e-3", "8/255"], "linf")] == [
        0.001,
        0.03,
        8 / 255,
    ]
    assert [format_radius(r) for r in (8 / 255, 0.5 / 255, 0.2, 0)] == [
        "8/255",
        "0.5/255",
        "0.2",
        "0",
    ]


def test_requirements_pin_every_dependency_within_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements.txt").read_text(), re.MULTILINE)
    for wanted in map(
        Requirement, project["dependencies"] + project["optional-dependencies"]["dev"]
    ):
        versions = [version for name, version in pins if name == wanted.name]
        assert versions and all(version in wanted.specifier for version in versions), wanted


def test_every_field_is_documented():
    manual = (ROOT / "docs" / "configuration.md").read_text()
    assert [
        field for field in flatten(default_config().to_dict()) if f"`{field}`" not in manual
    ] == []


LEVELS = [
    {"errors", "keys", "pytorch"},
    {"radii", "registry"},
    {"config", "runtime", "tracing"},
    {"layers", "data"},
    {"kernels"},
    {"attacks", "models"},
    {"defenses"},
    {"training", "evaluation"},
    {"analysis"},
    {"reporting"},
    {"runs"},
    {"experiments"},
    {"main", "__init__"},
]


def test_imports_point_one_way():
    level = {part: height for height, parts in enumerate(LEVELS) for part in parts}
    for file in (ROOT / "anf_jax").rglob("*.py"):
        part = file.relative_to(ROOT / "anf_jax").parts[0].removesuffix(".py")
        for imported in re.findall(r"from anf_jax\.(\w+)[\w.]* import", file.read_text()):
            assert imported in (part, "errors") or level[imported] < level[part], (file, imported)
