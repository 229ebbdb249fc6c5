"""Models and inputs as people have them, on problems whose answer is known."""

from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import anf_jax
from benchmarks.reference import ROBUST, Reference
from tests.support import LinearProblem, coloured_images

PROBLEM = LinearProblem(shape=(6, 5, 3))
EPS = PROBLEM.radius("linf")
TRUTH = PROBLEM.distances("linf") > EPS


@pytest.fixture
def module(torch, default_device):
    class Linear(torch.nn.Module):
        """It works in place, and takes a view that only the ordinary memory order allows."""

        def __init__(self):
            super().__init__()
            weights = PROBLEM.weights.reshape(6, 5, 3, -1).transpose(2, 0, 1, 3).reshape(90, -1)
            self.weights = torch.nn.Parameter(torch.tensor(weights))
            self.front = torch.nn.Identity()

        def forward(self, x):
            return SimpleNamespace(logits=self.front(x).sub_(0.5).view(len(x), -1) @ self.weights)

    return Linear().eval()


@pytest.fixture
def tensors(torch):
    return torch.tensor(PROBLEM.images).permute(0, 3, 1, 2), torch.tensor(PROBLEM.labels)


def test_a_pytorch_module_gets_the_true_answer_and_is_left_as_it_was(module, tensors, torch):
    before, generator = module.weights.detach().clone(), torch.get_rng_state()
    report = anf_jax.evaluate(module, *tensors, eps=EPS, norm="Linf", attacks="apgd-ce,fab-t,fast")
    np.testing.assert_array_equal(report.robust, TRUTH)
    predicted = module(torch.tensor(report.adversarial)).logits.argmax(1)
    np.testing.assert_array_equal(predicted == tensors[1], TRUTH)
    assert module.weights.grad is None and module.weights.requires_grad
    assert torch.equal(module.weights, before) and torch.equal(torch.get_rng_state(), generator)


def test_datasets_and_channels_last_arrays_come_back_as_they_came(module, tensors, torch):
    options = {"eps": EPS, "attacks": "fgsm"}
    dataset = anf_jax.evaluate(module, torch.utils.data.TensorDataset(*tensors), **options)
    arrays = anf_jax.evaluate(module, PROBLEM.images, np.eye(5)[PROBLEM.labels], **options)
    pairs = anf_jax.evaluate(
        PROBLEM.model, list(zip(PROBLEM.images, PROBLEM.labels, strict=True)), **options
    )
    np.testing.assert_allclose(
        dataset.adversarial.transpose(0, 2, 3, 1), pairs.adversarial, atol=1e-6
    )
    np.testing.assert_allclose(arrays.adversarial, pairs.adversarial, atol=1e-6)
    assert sum(counts.robust for counts in pairs.per_class.values()) == pairs.robust.sum() < 37
    assert pairs.per_class[0].total == (PROBLEM.labels == 0).sum()


def test_a_module_in_training_mode_is_refused_untouched(module, tensors, torch):
    module.front = torch.nn.BatchNorm2d(3)
    with pytest.raises(anf_jax.InputError, match=r"module\.eval"):
        anf_jax.evaluate(module, *tensors, eps=EPS)
    assert module.front.num_batches_tracked == 0


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ["round", "cast"])
def test_rounding_in_either_framework_is_passed_straight_through(rounding, module, tensors, torch):
    def rounded(x, library):
        if rounding == "round":
            return library.round(x * 4095) / 4095
        return ((x * 4095).int().float() if library is torch else (x * 4095).astype(int)) / 4095

    module.front.forward = lambda x: rounded(x, torch)
    in_jax = lambda x: PROBLEM.model(rounded(x, jnp)), PROBLEM.images, PROBLEM.labels
    for arguments in (in_jax, (module, *tensors)):
        report = anf_jax.evaluate(*arguments, eps=EPS, attacks="fast")
        np.testing.assert_array_equal(report.robust, TRUTH)
        assert "straight-through" in report.notes[0] and not report.checks


def test_a_random_module_is_noticed_and_seeded_image_by_image(module, tensors, torch):
    module.front.forward = lambda x: x + 0.05 * torch.randn_like(x)
    first, second = (
        anf_jax.evaluate(module, *tensors, eps=EPS, attacks="fgsm", batch_size=n) for n in (3, 8)
    )
    np.testing.assert_array_equal(first.broken_by, second.broken_by)
    assert first.mean_accuracy[1] < first.mean_accuracy[0] < 1


def test_progress_is_not_reused_after_a_modules_weights_change(module, tensors, torch, tmp_path):
    options = {"eps": EPS, "attacks": "fgsm", "resume": tmp_path / "progress.sqlite"}
    assert anf_jax.evaluate(module, *tensors, **options).robust.any()
    module.weights.data[0] *= 1000
    resumed = anf_jax.evaluate(module, *tensors, **options)
    fresh = anf_jax.evaluate(module, *tensors, **options | {"resume": None})
    np.testing.assert_array_equal(resumed.robust, fresh.robust)


@pytest.mark.parametrize(
    ("squash", "word"), [(lambda z: z, "logit"), (jax.nn.sigmoid, "probability")]
)
def test_one_output_stands_for_two_classes(squash, word):
    problem = LinearProblem(classes=2)
    eps = problem.radius("linf")
    report = anf_jax.evaluate(
        lambda x: squash(jnp.diff(problem.model(x))),
        problem.images,
        problem.labels,
        eps=eps,
        attacks="apgd",
    )
    np.testing.assert_array_equal(report.robust, problem.distances("linf") > eps)
    assert word in report.notes[0]


@pytest.mark.parametrize("shape", [(90,), (30, 3), (2, 3, 5, 3)])
def test_vectors_signals_and_volumes(shape):
    def model(x):
        assert x.shape[1:] == shape
        return {"logits": PROBLEM.model(x)}

    inputs = PROBLEM.images.reshape(-1, *shape)
    report = anf_jax.evaluate(model, inputs, PROBLEM.labels, eps=EPS, attacks="fast")
    np.testing.assert_array_equal(report.robust, TRUTH)
    assert report.adversarial.shape == inputs.shape


@pytest.mark.slow
def test_features_and_a_head_get_the_defences_in_either_framework(torch, default_device):
    torch.manual_seed(0)
    first, head = torch.nn.Linear(90, 20), torch.nn.Linear(20, 5)
    features = torch.nn.Sequential(torch.nn.Flatten(), first, torch.nn.Softplus())

    def dense(layer, x):
        return x @ layer.weight.detach().numpy().T + layer.bias.detach().numpy()

    in_jax = anf_jax.FeatureModel(
        lambda x: jax.nn.softplus(dense(first, x.transpose(0, 3, 1, 2).reshape(len(x), -1))),
        lambda z: dense(head, z),
    )
    models = [
        anf_jax.defend(m, "lm-cca", cca_steps=2)
        for m in (in_jax, anf_jax.FeatureModel(features, head))
    ]
    logits = [np.asarray(model(PROBLEM.images)) for model in models]
    np.testing.assert_allclose(*logits, atol=1e-5)
    assert np.abs(logits[0] - in_jax(PROBLEM.images)).max() > 0.01
    report = anf_jax.evaluate(
        models[1], PROBLEM.images, logits[0].argmax(1), eps=0.01, attacks="fast"
    )
    assert "soft-mask" in [stage.name for stage in report.stages] and report.robust.sum() < 37


class Theirs(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = anf_jax.ANF(kernel=7, filters=4, pool=3, axis_name="batch")(x, train)
        return anf_jax.MaskedHead(classes=3)(x.mean((1, 2)))


@pytest.mark.slow
def test_our_layers_train_alike_under_jit_pmap_and_shard_map():
    images, count = coloured_images(8)[0] / np.float32(255), min(jax.device_count(), 2)
    variables = Theirs().init(jax.random.key(0), images, True)

    def step(x):
        return Theirs().apply(variables, x, True, mutable="batch_stats")

    logits, statistics = jax.jit(step)(images)
    devices, by_batch = jax.devices()[:count], jax.P("batch")
    mapped = jax.pmap(step, "batch", devices=devices)(images.reshape(count, -1, 12, 12, 3))[0]
    mesh = jax.sharding.Mesh(np.array(devices), ("batch",))
    sharded = jax.shard_map(step, mesh=mesh, in_specs=by_batch, out_specs=(by_batch, jax.P()))(
        images
    )
    np.testing.assert_allclose(np.concatenate(mapped), logits, atol=1e-5)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), sharded, (logits, statistics)
    )


def test_our_layers_train_in_nnx():
    images = coloured_images(8)[0] / np.float32(255)
    layer = nnx.bridge.ToNNX(anf_jax.ANF(7, 4, 3), rngs=nnx.Rngs(0)).lazy_init(images, False)
    gradient = nnx.grad(lambda layer: layer(images, True, mutable=["batch_stats"]).var())(layer)
    assert np.abs(gradient["kernel"][...]).max() > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ROBUST)
def test_public_robust_modules_get_autoattacks_verdicts_from_fast(name, reference, torch):
    known = Reference(reference)
    record = known.robust_record(name)
    threat = {"eps": record["eps"], "norm": record["norm"]}
    report = anf_jax.evaluate(
        known.robust_module(name), *known.images(256), attacks="fast", **threat
    )
    assert (report.robust != known.verdicts(record)).sum() <= 1
    assert sum(stage.forward + stage.backward for stage in report.stages) < 98 * record["correct"]
