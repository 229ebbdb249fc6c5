"""Every figure: the analysis that it draws, its caption, and which runs may share it."""

import io
import json
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import matplotlib
from matplotlib.figure import Figure

from anf_jax.radii import format_radius
from anf_jax.reporting.figures import curves, gallery, headline, landscapes, pictures, spectra
from anf_jax.reporting.figures.style import RC, Shown
from anf_jax.reporting.rows import Comparison
from anf_jax.reporting.run import Analysis, Run

HISTORY = "history"
MAIN_PLOT = "worst_case"
MOST_RUNS_A_FIGURE = 12
EVERY_SEED = (HISTORY, "radius", "noise", "layers")  # Other plots show a recipe's first seed.
DOTS_AN_INCH = 160


@dataclass(frozen=True)
class Kind:
    """The caption may name the analysis's settings, and `count`, its number of images."""

    draw: Callable[[Sequence[Shown]], Figure]
    analysis: str
    title: str
    caption: str


@dataclass(frozen=True)
class Drawn:
    """`width` is in inches."""

    name: str
    title: str
    caption: str
    png: bytes
    pdf: bytes
    width: float


KINDS = (
    Kind(
        curves.training,
        HISTORY,
        "Training",
        "Accuracy is on images held out from training. A dashed line is under PGD-20 at the "
        "training radius, by an attacker who cannot see any test-time defence.",
    ),
    Kind(
        curves.radius,
        "radius",
        "Accuracy against radius, under one attack",
        "{count} images under {attack} alone, so an upper bound, with 95% intervals.",
    ),
    Kind(
        curves.noise,
        "noise",
        "Accuracy against Gaussian noise",
        "{count} images that must be right both clean and noisy, with 95% intervals.",
    ),
    Kind(
        gallery.gallery,
        "gallery",
        "Images that were fooled",
        "Each example shows the clean image, the attacker's change stretched to full contrast, and "
        "the attacked image. Above an image are the model's answer and its confidence.",
    ),
    Kind(
        spectra.radial_profiles,
        "spectra",
        "Noise by frequency",
        "Mean power in rings of frequency, over {count} images. The noise is Gaussian with "
        "deviation {spectrum_eps}, or {attack} at that radius. White noise has 80% of its power "
        "above 0.25.",
    ),
    Kind(
        spectra.spectra,
        "spectra",
        "Noise spectra",
        "The same noise, for the input's channels and the first layer's first twelve. Low "
        "frequencies are at each tile's centre. Each channel is relative to its own mean power.",
    ),
    Kind(
        curves.layers,
        "layers",
        "Denoising, layer by layer",
        "Signal to attack noise, for {count} images under {attack} at {eps}; higher is quieter. "
        "mPSNR also rises where a network merely scales its features down. The ratio does not.",
    ),
    Kind(
        pictures.filters,
        "filters",
        "First-layer filters",
        "Those of largest norm, each scaled to its own peak.",
    ),
    Kind(
        pictures.feature_maps,
        "feature_maps",
        "Feature maps",
        "The first layer's first channels, under {attack} at {feature_eps}: enough to be seen.",
    ),
    Kind(
        landscapes.decision_regions,
        "decision_regions",
        "Decision regions",
        "DeepView of {count} images, clean and under {attack} at {eps}. A dot has its true "
        "class's colour, and the background the model's class, paler where it is unsure. A ring, "
        "in the model's class, marks a point that the plot gets wrong. The scores say how "
        "often the plot agrees with the model: by a vote of 5 neighbours, and by the map back "
        "to images, on points that it was and was not fitted to. Distances in the plane are not "
        "margins.",
    ),
    Kind(
        landscapes.loss_surface,
        "loss_surface",
        "Loss surface",
        "Cross-entropy as the weights move in two random, filter-normalised directions, on "
        "{count} images attacked once, at the centre, by {attack} at {eps}. It describes the "
        "weights, and proves nothing about robustness to inputs.",
    ),
    Kind(
        pictures.counter_attack,
        "counter_attack",
        "The counter-attack",
        "Images, predictions and penultimate activations, with their cosine similarity to the "
        "clean ones. The attacker is PGD-20 and cannot see the counter-attack. Images that it "
        "rescues for the first run are shown first, so they flatter it; the means are over all.",
    ),
)


def draw_all(runs: Sequence[Run]) -> Iterator[Drawn]:
    for kind in KINDS:
        for number, shown in enumerate(_comparable(runs, kind.analysis), 1):
            data = shown[0].data
            settings = {
                name: format_radius(value) if isinstance(value, float) else value
                for name, value in data.settings.items()
            }
            caption = kind.caption.format(count=len(data.arrays.get("labels", ())), **settings)
            families = {item.run.family for item in shown}
            if sum(run.family in families for run in runs) > len(families):
                every = kind.analysis in EVERY_SEED
                caption += " Each seed has a line." if every else " One seed of each is shown."
            name = kind.draw.__name__ + (f"_{number}" if number > 1 else "")
            yield _drawn(name, kind.title, caption, partial(kind.draw, shown))


def main_plot(comparison: Comparison, number: int) -> Drawn | None:
    """None where there is only one number to draw."""
    name, threat = f"{MAIN_PLOT}_{number}", comparison.headline
    spreads = (
        "the range of a recipe's seeds" if len(row.seeds) > 1 else "a single run's 95% interval"
        for row in comparison.rows
    )
    caption = f"The worst case of all attacks run, on {comparison.images}."
    spread = " or ".join(dict.fromkeys(spreads))
    if headline.curve_norms(comparison):
        caption += f" Radius 0 is clean accuracy. A band is {spread}."
        draw = partial(headline.against_radius, comparison)
        return _drawn(name, "Accuracy against radius", caption, draw)
    if threat and sum(row.has(threat) and bool(row.clean) for row in comparison.rows) > 1:
        draw = partial(headline.side_by_side, comparison, threat)
        return _drawn(name, "Clean and robust accuracy", f"{caption} A line is {spread}.", draw)
    return None


def _comparable(runs: Sequence[Run], analysis: str) -> list[list[Shown]]:
    """Runs share axes only if they were analysed on the same images with the same settings."""
    groups: dict[object, list[Shown]] = defaultdict(list)
    for run in runs:
        trained = analysis == HISTORY and run.history
        if data := Analysis({}, {}, "") if trained else run.analyses.get(analysis):
            settings = json.dumps({**data.settings, "seed": None}, sort_keys=True)
            key = data.images, settings, tuple(run.class_names)
            group = groups[None if analysis == "gallery" else key]  # It has no axes to share.
            item = Shown(run, data)
            if analysis in EVERY_SEED or all(other.label != item.label for other in group):
                group.append(item)
    return [
        group[start : start + MOST_RUNS_A_FIGURE]
        for group in groups.values()
        for start in range(0, len(group), MOST_RUNS_A_FIGURE)
    ]


def _drawn(name: str, title: str, caption: str, draw: Callable[[], Figure]) -> Drawn:
    png, pdf = io.BytesIO(), io.BytesIO()
    with matplotlib.rc_context(RC), warnings.catch_warnings(action="ignore", category=UserWarning):
        figure = draw()
        figure.savefig(png, format="png", dpi=DOTS_AN_INCH)
        figure.set_layout_engine("none")  # It is laid out now, and that is most of the cost.
        figure.savefig(pdf, format="pdf")
    return Drawn(name, title, caption, png.getvalue(), pdf.getvalue(), figure.get_figwidth())
