"""From settings to the network and the training recipe that they describe."""

from dataclasses import replace
from pathlib import Path

from anf_jax.analysis.catalogue import ANALYSES
from anf_jax.config.files import Config, settings_of
from anf_jax.config.settings import Model, Settings
from anf_jax.data.augmentation import Augmentation
from anf_jax.data.corruptions import read_corruptions
from anf_jax.data.sources import resolve_source
from anf_jax.defenses.counter_attack import CounterAttack
from anf_jax.defenses.oracles import ORACLES
from anf_jax.defenses.test_time import DEFENSES, masked_count
from anf_jax.errors import InputError, require_known
from anf_jax.evaluation.suites import attack_names, single_stage
from anf_jax.models.backbones import backbone
from anf_jax.models.body import Body
from anf_jax.models.classifier import Classifier
from anf_jax.models.network import Network
from anf_jax.models.resnet import ResNet
from anf_jax.training.objectives import OBJECTIVES, ObjectiveSettings
from anf_jax.training.optimizers import make_optimizer, make_schedule
from anf_jax.training.step import Recipe


def checked(config: Config) -> Settings:
    """With absolute paths. What can be seen to be wrong is refused here, before any work."""
    settings = settings_of(config)
    data, model, analysis = settings.data, settings.model, settings.analysis
    attack_names(settings.eval.attacks)
    for name in filter(None, (settings.eval.mpsnr_attack, analysis.attack)):
        single_stage(name)
    if settings.eval.towards and (
        settings.eval.minimal_radii or set(settings.eval.defense) & set(ORACLES)
    ):
        raise InputError("eval.towards is for attacks at a fixed radius, and not for oracles.")
    if settings.eval.corruptions:
        read_corruptions(Path(settings.eval.corruptions).expanduser())
    for name in (*analysis.figures, *analysis.after_training):
        require_known("analysis", name, ANALYSES)
    for name in set(settings.eval.defense) - set(ORACLES):
        DEFENSES.get_part(name)

    def absolute(name: str) -> str:
        path = Path(name).expanduser()
        return str(path.resolve()) if name and path.exists() else name

    source = resolve_source(data.source, data.tfds_dir)
    data = replace(data, source=source, classes=absolute(data.classes))
    return replace(settings, data=data, model=replace(model, weights=absolute(model.weights)))


def build_network(model: Model, image_shape: tuple[int, ...], classes: int) -> Network:
    """The network in float32, as it is judged."""
    first, (height, width, channels) = model.first_layer, image_shape
    if first.pool > 1 and 2 * first.pool_padding > first.pool:
        raise InputError("model.first_layer.pool_padding exceeds half the pool. Lower it.")
    responses = max(first.pool - 2 * first.pool_padding, 1)
    reach = 1 if first.same else first.kernel - 2 * first.padding
    if min(height, width) < (needed := max((responses - 1) * first.stride + reach, first.stride)):
        raise InputError(
            f"The images are {height} x {width}, but this first layer needs {needed} pixels a "
            "side. Lower the kernel, the stride or the pool in model.first_layer."
        )
    if classes < 2:
        raise InputError("The data has a single class. A classifier needs at least two.")
    mean, std = model.mean or (0.0,), model.std or (1.0,)
    if {len(mean), len(std)} - {1, channels}:
        raise InputError(
            f"model.mean and model.std each need one value, or one for each of the {channels} "
            "channels."
        )
    return Network(classes, _build_body(model), first, mean, std)


def _build_body(model: Model) -> Body:
    body = backbone(model.backbone)
    blocks, strides = model.blocks or body.blocks, model.strides or body.strides
    if not len(blocks) <= len(strides) <= len(body.blocks):
        raise InputError(
            f"{model.backbone} has {len(body.blocks)} stages. Give model.blocks at most that many "
            "numbers, and model.strides one for each stage."
        )
    width = model.width or body.width
    body = body.clone(blocks=blocks, strides=strides[: len(blocks)], width=width)
    if isinstance(body, ResNet):
        return body.clone(shortcut=model.shortcut)
    if model.shortcut != "projection":
        raise InputError(f"{model.backbone} has no zero-pad shortcut. Leave model.shortcut out.")
    return body


def build_recipe(settings: Settings, model: Classifier, steps_per_epoch: int) -> Recipe:
    train, data = settings.train, settings.data
    epochs = (train.schedule == "cosine" and train.cosine_epochs) or train.epochs
    if train.warmup_epochs >= epochs:
        raise InputError(f"train.warmup_epochs must be under the schedule's {epochs} epochs.")
    steps, warmup = epochs * steps_per_epoch, int(train.warmup_epochs * steps_per_epoch)
    schedule = make_schedule(train.schedule, train.learning_rate, steps, warmup, train.milestones)
    # 2.5 radii in all can cross the ball; a single step overshoots less (Wong et al., 2020).
    step_size = train.eps.eps * min(2.5 / train.attack_steps, 1.25)
    return Recipe(
        network=model.network.clone(dtype=train.dtype),
        optimizer=make_optimizer(
            train.optimizer, schedule, train.momentum, train.weight_decay, train.muon_share
        ),
        objective=OBJECTIVES.get_part(train.objective),
        settings=ObjectiveSettings(
            label_smoothing=train.label_smoothing,
            norm=train.eps.norm,
            eps=train.eps.eps,
            attack_steps=train.attack_steps,
            step_size=step_size if train.step_size is None else train.step_size,
            k=masked_count(settings.masking.k, model.feature_count),
            counter_attack=CounterAttack.of(settings.masking),
            delta=train.delta,
            trades_beta=train.trades_beta,
        ),
        augmentation=Augmentation(data.flip, data.crop_padding, data.noise),
        averaging=train.weight_averaging,
        seed=settings.seed,
    )
