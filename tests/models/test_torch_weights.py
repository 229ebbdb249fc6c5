import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import anf_jax
from anf_jax import InputError
from anf_jax.data.decoding import Framing
from anf_jax.main import main
from anf_jax.models.classifier import Classifier
from anf_jax.models.torch_weights import fitted, to_state_dict, write_weights
from anf_jax.models.weights import read_weights
from tests.support import coloured_images, network_of, random_variables, tiny_classifier

SMALL = (6, 6, 3)


@pytest.fixture
def twin():
    pytest.importorskip("torch", reason="PyTorch is optional: pip install torch")
    from anf_jax import pytorch

    return pytorch


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("resnet20_anf", {"blocks": "1,1", "shortcut": "zero-pad"}),
        ("resnet50_imagenet_baseline", {"blocks": "2,1", "width": 8}),
        ("resnet50_imagenet_anf", {"blocks": "1,1", "width": 8}),
        ("wrn28_10_baseline", {"blocks": "1,2", "width": 8}),
        ("wrn28_10_anf", {"blocks": "1,1", "width": 8}),
        ("vgg16_baseline", {"blocks": "1,2,1,1,1", "width": 4}),
        ("vgg16_anf", {"blocks": "1,1", "width": 4}),
        ("efficientnet_b0_baseline", {"backbone": "efficientnet_b3", "blocks": "2,1,2"}),
        ("efficientnet_b0_anf", {"blocks": "1,1"}),
    ],
)
def test_an_export_gives_pytorch_the_same_logits_and_gradients(name, changes, twin, tmp_path):
    config, shape = anf_jax.load_config(name), (32, 33, 3)
    config.model.update(changes)
    network = network_of(config, shape, 5)
    model = Classifier(network, random_variables(network, shape), tuple("abcde"), Framing(shape))
    write_weights(tmp_path / "w", model)
    images = np.random.default_rng(0).random((2, *shape), np.float32)

    x = twin.torch.tensor(images.transpose(0, 3, 1, 2), requires_grad=True)
    logits = twin.load(tmp_path / "w")(x)
    logits[:, 0].sum().backward()
    ours, pull_back = jax.vjp(jax.jit(anf_jax.accelerated(model)), images)
    (gradient,) = pull_back(np.eye(5, dtype=np.float32)[[0, 0]])
    for found, expected in [(ours, logits.detach()), (gradient, x.grad.permute(0, 2, 3, 1))]:
        assert np.linalg.norm(found - expected.numpy()) < 1e-3 * float(expected.norm())
    back = fitted(read_weights(str(tmp_path / "w")), network, shape)
    jax.tree.map(np.testing.assert_array_equal, back, model.variables)


@pytest.mark.slow
def test_efficientnet_in_training_has_pytorchs_weight_gradients(twin, tmp_path):
    config, shape = anf_jax.load_config("efficientnet_b0_anf"), (16, 16, 3)
    config.model.update(blocks="1,1,1", first_layer={"filters": 32})
    network = network_of(config, shape, 5)
    variables = random_variables(network, shape)
    write_weights(tmp_path / "w", Classifier(network, variables, tuple("abcde"), Framing(shape)))
    images = np.random.default_rng(0).random((8, *shape), np.float32)
    module = twin.load(tmp_path / "w").train()
    module.features(twin.torch.tensor(images.transpose(0, 3, 1, 2)))[
        :, :9
    ].square().sum().backward()

    def loss(params):
        def features(x):
            changed = variables | {"params": params}
            return network.apply(changed, x, True, method="features", mutable="batch_stats")[0]

        return (features(images)[:, :9] ** 2).sum()

    ours = to_state_dict(
        network, {"params": jax.jit(jax.grad(anf_jax.accelerated(loss)))(variables["params"])}
    )
    for name, weights in module.named_parameters():
        if weights.ndim == 4:
            assert np.linalg.norm(ours[name] - weights.grad.numpy()) < 0.01 * weights.grad.norm(), (
                name
            )


def test_a_trained_run_is_exported_from_the_command_line(trained, twin, tmp_path):
    assert main(["--mode=export", f"--workdir={trained}", f"--output={tmp_path / 'w'}"]) == 0
    images, _ = coloured_images(3)
    logits = twin.load(tmp_path / "w")(twin.torch.tensor(images.transpose(0, 3, 1, 2)) / 255)
    np.testing.assert_allclose(anf_jax.load(trained)(images), logits.detach(), atol=1e-4)


def test_an_export_is_refused_by_a_config_that_its_shapes_would_fit(tmp_path):
    model = tiny_classifier()
    write_weights(tmp_path / "w", model)
    with pytest.raises(InputError, match=r"exported with model.mean \[0.0\]"):
        fitted(read_weights(str(tmp_path / "w")), model.network.clone(mean=(0.5,)), SMALL)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.pop("layer1.0.bn2.running_var"), "layer1.0.bn2.running_var is missing"),
        (lambda d: d.update({"fc.weight": np.ones((5, 16))}), r"fc.weight .* \(4, 16\)"),
        (lambda d: d.update({"layer9.0.conv1.weight": np.ones(1)}), "has layer9.0.conv1.weight"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, edit, message):
    model = tiny_classifier()
    tensors = to_state_dict(model.network, model.variables)
    edit(tensors)
    save_file({f"module.{name}": tensor for name, tensor in tensors.items()}, tmp_path / "w")
    with pytest.raises(InputError, match=message):
        fitted(read_weights(str(tmp_path / "w")), model.network, SMALL)


@pytest.mark.slow
def test_timm_weights_from_the_hub_classify_and_are_attacked(reference, tmp_path):
    flags = ["--mode=eval", "--config=resnet50_imagenet_baseline", f"--workdir={tmp_path}"]
    fields = {
        "model.weights": "hf://timm/resnet18.a1_in1k",
        "data.source": reference / "data" / "imagenet_samples",
        "eval.attacks": "fgsm",
        "eval.mpsnr_attack": "",
        "eval.samples": 8,
    }
    assert main([*flags, *(f"--config.{name}={value}" for name, value in fields.items())]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["clean_accuracy"] >= 5 / 8
    assert results["attacks"][0]["accuracy"] < results["clean_accuracy"]
