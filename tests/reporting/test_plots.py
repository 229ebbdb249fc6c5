import numpy as np
import pytest

from anf_jax.evaluation.report import Caveat
from anf_jax.reporting.figures.gallery import gallery
from anf_jax.reporting.figures.headline import against_radius, side_by_side
from anf_jax.reporting.figures.style import Shown
from anf_jax.reporting.labels import labelled
from anf_jax.reporting.rows import comparisons
from anf_jax.reporting.run import Analysis
from tests.reporting.made_up import attacked, clean, run_of


def test_the_main_plot_has_the_worst_case_and_no_blind_attacker():
    records = attacked(10), attacked(range(5, 15), "fgsm"), attacked(2, eps=2 / 255)
    blind = attacked(1, "transfer", 4 / 255, caveat=Caveat.BLIND)
    (comparison,) = comparisons(labelled([run_of("a", clean(), *records, blind)]))
    (line,) = against_radius(comparison).axes[0].lines
    np.testing.assert_allclose(line.get_xydata(), [[0, 90], [1, 25], [2, 0]])


@pytest.mark.parametrize("name", ["a", "_hidden", "WRN-28-10, learning rate 0.1", "long_" * 30])
def test_a_legend_lies_inside_its_plot(name):
    records = clean(), attacked(10), attacked(2, eps=2 / 255)
    (comparison,) = comparisons(labelled([run_of(f"{name}{n}", *records) for n in range(9)]))
    curves, bars = against_radius(comparison), side_by_side(comparison, comparison.headline)
    for figure, entries in [(curves, 9), (bars, 2)]:
        figure.draw_without_rendering()
        (legend,) = figure.legends
        box = legend.get_window_extent()
        assert len(legend.texts) == entries
        assert all(figure.bbox.contains(*corner) for corner in box.corners())
        assert not box.overlaps(figure.axes[0].get_tightbbox())


def test_the_gallery_shows_only_images_that_were_fooled():
    def titles(**arrays):
        arrays |= {"images": np.zeros((2, 3, 4, 4, 1)), "labels": np.array([0, 0, 1])}
        data = Analysis(arrays, {"attack": "pgd", "eps": 0.1}, "")
        (part,) = gallery([Shown(run_of("a", clean()), data)]).subfigs
        return [axes.get_title() for axes in part.axes if axes.images] or part.get_suptitle()

    predicted = np.array([[0, 3, 1], [0, 2, 2]])
    confidence = np.array([[0.5, 0.5, 0.9], [0.5, 0.5, 0.6]])
    assert titles(predicted=predicted, confidence=confidence) == ["dog\n90%", "change", "fox\n60%"]
    assert titles(predicted=predicted) == ["dog", "change", "fox"]
    assert "none of the first 3 images was fooled" in titles(predicted=predicted[[0, 0]])
