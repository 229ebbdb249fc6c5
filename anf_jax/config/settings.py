"""Every config field, with its default, its meaning and the typed value that it is read into."""

from dataclasses import dataclass

from anf_jax.config.values import any_radius, choice, count, option, radius_list, several, within
from anf_jax.radii import Threat, parse_norm, parse_radius

WHOLE, SHARE, POSITIVE = within(kind=int), within(below=1), within(1e-30)
MOST_CHANNELS, MOST_IN_A_BATCH = 2**13, 2**16


@dataclass(frozen=True)
class Data:
    source: str = option("cifar10", "A data set's name, folder or file")
    tfds_dir: str = option("", "Where to look for sets that TensorFlow Datasets has prepared")
    classes: str = option("", "A file of the model's class names in order, by-value or by-text")
    image_size: int | None = option(None, "Scale and crop images to this side", count(1025), int)
    imagenet_crops: bool = option(False, "Use ImageNet's random and centre crops")
    streaming: bool | None = option(None, "Decode training images only when needed", kind=bool)
    train_samples: int | None = option(None, "Train on this many images only", count(), int)
    validation_samples: int | None = option(None, "Training images to hold out", WHOLE, int)
    flip: bool = option(True, "Flip training images at random")
    crop_padding: int = option(4, "Shift training images by up to this", within(0, 1025, int))
    noise: float = option("0", "Gaussian noise added to training images", parse_radius, object)


@dataclass(frozen=True)
class FirstLayer:
    kernel: int = option(15, "The first convolution's side (K); 0 for none", within(0, 128, int))
    filters: int = option(256, "Its number of filters (F)", count(MOST_CHANNELS))
    pool: int = option(5, "The max-pool's side (M); 1 is no pool", count(128))
    stride: int = option(1, "The convolution's stride", count(128))
    padding: int = option(1, "The convolution's padding", within(0, 128, int))
    same: bool = option(False, "Pad the convolution as TensorFlow's SAME instead")
    pool_stride: int = option(1, "The pool's stride", count(128))
    pool_padding: int = option(1, "The pool's padding", WHOLE)


@dataclass(frozen=True, kw_only=True)
class Model:
    backbone: str = option("resnet20", "The network after the first layer")
    width: int | None = option(None, "Channels of the first stage", count(MOST_CHANNELS), int)
    blocks: tuple[int, ...] = option("", "Blocks in each stage", several(count(1000)), object)
    strides: tuple[int, ...] = option("", "Each stage's stride", several(count(128)), object)
    shortcut: str = option("projection", "A ResNet's shortcuts", choice("projection", "zero-pad"))
    first_layer: FirstLayer
    mean: tuple[float, ...] = option("", "Subtracted from pixels", several(within(0, 1.01)), object)
    std: tuple[float, ...] = option("", "Divides them next", several(within(1e-6, 4)), object)
    weights: str = option("", "Weights to evaluate, or to start training from")


@dataclass(frozen=True)
class Masking:
    k: int | None = option(None, "How many features the mask zeroes", WHOLE, int)
    cca_steps: int = option(10, "The counter-attack's steps", within(0, 10**4, int))
    cca_eps: float = option("8/255", "The counter-attack's radius", parse_radius, object)
    cca_step_size: float = option("2/255", "The counter-attack's step", parse_radius, object)


@dataclass(frozen=True)
class Train:
    epochs: int = option(200, "Passes over the training images", count())
    batch_size: int = option(128, "Images in a step, over all devices", count())
    accumulation: int = option(1, "Split each batch into this many parts", count())
    optimizer: str = option("sgd", "sgd, adamw or muon", choice("sgd", "adamw", "muon"))
    learning_rate: float = option(0.1, "The peak learning rate", POSITIVE)
    muon_share: float = option(0.2, "Muon's rate, as a share of the learning rate", within())
    momentum: float = option(0.9, "Momentum, or AdamW's first beta", SHARE)
    weight_decay: float = option(1e-4, "Weight decay on every parameter", within())
    schedule: str = option("cosine", "The decay", choice("cosine", "step", "linear", "constant"))
    warmup_epochs: float = option(0.0, "Epochs of linear warm-up", within())
    cosine_epochs: int | None = option(None, "Where the cosine reaches zero", count(), int)
    milestones: tuple[float, ...] = option(
        "0.625,0.75", "Shares of the run at which step decays", several(within(1e-9, 1)), object
    )
    label_smoothing: float = option(0.0, "Label smoothing", SHARE)
    weight_averaging: float = option(0.0, "Decay of a moving average of the weights", SHARE)
    dtype: str = option("float32", "The backbone's precision", choice("float32", "bfloat16"))
    objective: str = option("standard", "What a training step minimises")
    norm: str = option("linf", "The training attack's norm", lambda norm, _: parse_norm(norm))
    eps: Threat = option("linf:8/255", "The training attack's radius", kind=object)
    attack_steps: int = option(10, "The training attack's steps", count(10**4))
    step_size: float | None = option("", "The training attack's step", any_radius, object)
    delta: float = option("0", "Extra room in lc-cca-star", parse_radius, object)
    trades_beta: float = option(6.0, "The weight of TRADES's divergence", within())
    parallelism: str = option("jit", "jit or pmap", choice("jit", "pmap"))
    checkpoint_minutes: float = option(10.0, "Also save this often within an epoch", within())


@dataclass(frozen=True)
class Eval:
    attacks: tuple[str, ...] = option("", "Attacks and suites to run", several(), object)
    eps: tuple[Threat, ...] = option("linf:1/255", "One or more radii", kind=object)
    norm: str = option("linf", "The norm of those radii", lambda norm, _: parse_norm(norm))
    sigma: float = option("16/255", "The deviation of the gaussian attack", parse_radius, object)
    split: str = option("test", "test, or validation", choice("test", "validation"))
    samples: int | None = option(None, "Evaluate this many images only", count(), int)
    checkpoint: tuple[str, ...] = option(
        "best", "best, last or both", several(choice("best", "last")), object
    )
    defense: tuple[str, ...] = option("none", "Test-time defences to score", several(), object)
    mpsnr_attack: str = option("fgsm", "The attack under which mPSNR is measured; empty for none")
    batch_size: int | None = option(None, "Images attacked at once", count(MOST_IN_A_BATCH), int)
    towards: str = option("", "Attack towards this class only: its name or number")
    minimal_radii: bool = option(False, "Also find the smallest radius that breaks each image")
    corruptions: str = option("", "Also score on this CIFAR-10-C or CIFAR-100-C folder")
    save_pngs: bool = option(False, "Write adversarial PNG files, verified after rounding")
    save_images: bool = option(False, "Write the adversarial images to the workdir")


@dataclass(frozen=True)
class Analysis:
    figures: tuple[str, ...] = option("", "What --mode=analyze makes", several(), object)
    after_training: tuple[str, ...] = option(
        "filters,gallery,feature_maps,layers,spectra", "What training makes", several(), object
    )
    attack: str = option("pgd", "The attack that the analyses use")
    eps: float = option("1/255", "Its L-inf radius", parse_radius, object)
    samples: int = option(256, "Images for layers, spectra, noise and radius", count())
    spectrum_eps: float = option("4/255", "The radius for spectra", parse_radius, object)
    feature_eps: float = option("16/255", "The radius for feature_maps", parse_radius, object)
    radii: tuple[float, ...] = option(
        "0.5/255,1/255,2/255,4/255,8/255", "The points of radius", radius_list, object
    )
    sigmas: tuple[float, ...] = option(
        "0.25/255,0.5/255,1/255,2/255,4/255,8/255,16/255,32/255",
        "Those of noise",
        radius_list,
        object,
    )
    surface_points: int = option(21, "The loss surface's side; odd", within(3, 1000, int))
    surface_samples: int = option(128, "The loss surface's images", count())
    deepview_samples: int = option(150, "The decision regions' images", count(10**4))
    deepview_grid: int = option(100, "The side of their grid", within(3, 2000, int))


@dataclass(frozen=True, kw_only=True)
class Settings:
    seed: int = option(0, "Seeds weights, shuffling and attacks", within(0, 2**31, int))
    note: str = option("", "Text to print when the job ends")
    data: Data
    model: Model
    masking: Masking
    train: Train
    eval: Eval
    analysis: Analysis
