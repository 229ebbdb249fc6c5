"""Decision regions in the plane, by DeepView (Schulz, Hinder and Hammer, 2020)."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import entr, rel_entr, softmax

from anf_jax.analysis.study import Arrays, Plan, Study
from anf_jax.models.batching import wrapped
from anf_jax.runtime.progress import progress

Logits = Callable[[np.ndarray], Any]

PATH_POINTS = 5
EUCLIDEAN_SHARE = 0.65
NEIGHBOURS, VOTERS = 30, 5
INVERSE_SHARPNESS, INVERSE_RATE, INVERSE_STEPS = 500, 0.1, 2000
FITTED_SHARE = 0.7
VALUES_AT_ONCE = 2**22
MAPPED_CLASSES = 10  # As many as there are colours that can be told apart.


def plan(study: Study) -> Plan:
    section, labels = study.settings.analysis, study.images.labels
    shown = np.isin(labels, np.unique(labels)[:MAPPED_CLASSES])
    images, grid = study.images.select(shown).first(section.deepview_samples), section.deepview_grid

    def compute() -> Arrays:
        pairs = study.attacked(study.bare, images, section.eps)
        return {
            f"{view}_{name}": array
            for view, pixels in zip(("clean", "attacked"), pairs, strict=True)
            for name, array in decision_regions(study.bare, pixels, grid).items()
        }

    obstacle = f"it needs over {NEIGHBOURS} images." if len(images) <= NEIGHBOURS else ""
    settings = study.depends_on(eps=section.eps, deepview_grid=grid)
    return Plan(images, settings, compute, obstacle=obstacle)


def decision_regions(model: Logits, images: np.ndarray, grid: int) -> Arrays:
    """`images` must be in random order, and more than `NEIGHBOURS`. Scores are agreements."""
    flat = images.reshape(len(images), -1)
    predicted = np.asarray(model(images)).argmax(1)
    fisher, euclidean = fisher_distances(model, images), cdist(flat, flat)
    points = _embed(
        (1 - EUCLIDEAN_SHARE) * fisher / (fisher.max() or 1)
        + EUCLIDEAN_SHARE * euclidean / (euclidean.max() or 1)
    )

    def classify(places: np.ndarray, fitted: int) -> np.ndarray:
        to_images = fit_inverse(points[:fitted], flat[:fitted])
        return _probabilities(
            model, lambda rows: to_images(places[rows]).clip(-0.5, 1.5), len(places), images
        )

    margin = 0.1 * np.ptp(points, axis=0)
    axes = np.linspace(points.min(0) - margin, points.max(0) + margin, grid).T
    nodes = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    background = classify(nodes, len(points))
    regions = background.argmax(1)
    fitted = round(FITTED_SHARE * len(points))
    reproduced = classify(points, fitted).argmax(1) == predicted
    return {
        "points": points,
        "predicted": predicted,
        "axes": axes,
        "regions": regions.reshape(grid, grid),
        # Over its largest possible value, not the figure's, so that models can be compared.
        "uncertainty": (entr(background).sum(1) / np.log(background.shape[1])).reshape(grid, grid),
        "misdrawn": regions[cdist(points, nodes).argmin(1)] != predicted,
        "fidelity": np.array(
            [
                _neighbour_agreement(points, predicted),
                reproduced[:fitted].mean(),
                reproduced[fitted:].mean(),
            ]
        ),
    }


def fisher_distances(model: Logits, images: np.ndarray) -> np.ndarray:
    """The root Jensen-Shannon divergence, summed along the straight path between each pair."""
    count = len(images)
    first, second = np.triu_indices(count, 1)
    ends = _probabilities(model, images.__getitem__, count, images)
    lengths, previous = np.zeros(len(first)), ends[first]
    shares = np.linspace(0, 1, PATH_POINTS + 2, dtype=np.float32)[1:]
    for share in progress(shares, "Fisher distances", len(shares)):

        def between(rows: np.ndarray, share: float = share) -> np.ndarray:
            return (1 - share) * images[first[rows]] + share * images[second[rows]]

        here = ends[second] if share == 1 else _probabilities(model, between, len(first), images)
        middle = (previous + here) / 2
        divergence = (rel_entr(previous, middle) + rel_entr(here, middle)).sum(1) / 2
        lengths, previous = lengths + np.sqrt(divergence.clip(0)), here
    distances = np.zeros((count, count))
    distances[first, second] = distances[second, first] = lengths
    return distances


def fit_inverse(points: np.ndarray, flat: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From the plane back to flat images. The descent's early stop regularises; this is its end."""
    sharpness = INVERSE_SHARPNESS / np.ptp(points, axis=0).mean()

    def weights(places: np.ndarray) -> np.ndarray:
        nearness = 1 / (1 + sharpness * cdist(places, points, "sqeuclidean"))
        return nearness / nearness.sum(1, keepdims=True)

    own = weights(points)
    left, singular, right = np.linalg.svd(own)
    progress = 1 - (1 - INVERSE_RATE * singular**2) ** INVERSE_STEPS
    gains = np.divide(progress, singular, np.zeros_like(singular), where=singular > 0)
    anchors = (flat + (right.T * gains) @ (left.T @ (flat - own @ flat))).astype(np.float32)
    return lambda places: weights(places).astype(np.float32) @ anchors


def _probabilities(
    model: Logits, make: Callable[[np.ndarray], np.ndarray], count: int, like: np.ndarray
) -> np.ndarray:
    """Of `count` images that are made a batch at a time. All batches have one shape."""
    size = min(max(VALUES_AT_ONCE // like[0].size, 1), 512)
    batches = wrapped(count, size).reshape(-1, size)
    logits = [np.asarray(model(make(rows).reshape(size, *like.shape[1:]))) for rows in batches]
    return softmax(np.concatenate(logits)[:count].astype(float), axis=1)


def _embed(distances: np.ndarray) -> np.ndarray:
    from umap import UMAP  # It compiles as it is imported.

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        reducer = UMAP(
            NEIGHBOURS,
            metric="precomputed",
            min_dist=0.1,
            spread=1.0,
            random_state=42,
            compatibility_layout=True,
        )
        return reducer.fit_transform(distances).astype(float)


def _neighbour_agreement(points: np.ndarray, predicted: np.ndarray) -> float:
    distances = cdist(points, points) + np.diag(np.full(len(points), np.inf))
    votes = [np.bincount(predicted[row[:VOTERS]]).argmax() for row in distances.argsort(1)]
    return float(np.mean(votes == predicted))
