import shutil

import numpy as np

import anf_jax
from anf_jax.evaluation import progress_store
from anf_jax.evaluation.engine.engine import Engine
from anf_jax.evaluation.engine.results import RESULT_DTYPE, SampleResults
from tests.support import ROOT, coloured_images, tiny_classifier


def evaluate(**options):
    model, (images, _) = tiny_classifier(), coloured_images(12, side=6)
    labels = np.asarray(model(images)).argmax(1)
    return anf_jax.evaluate(model, images, labels, eps=0.25, attacks="fast", **options)


def test_progress_of_format_2_is_reused_whole(tmp_path, monkeypatch):
    """The file is what `evaluate` above left at version 0.2.0."""
    expected = evaluate()
    path = shutil.copy(ROOT / "tests" / "evaluation" / "progress_format_2.sqlite", tmp_path)
    monkeypatch.setattr(Engine, "attack", None)
    resumed = evaluate(resume=path)
    assert 0 < resumed.robust.sum() < 12
    np.testing.assert_array_equal(resumed.broken_by, expected.broken_by)
    np.testing.assert_allclose(resumed.adversarial, expected.adversarial, atol=1e-6)
    assert [s.forward for s in resumed.stages] == [s.forward for s in expected.stages]


def test_a_large_batch_is_split_over_several_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(progress_store, "MAX_BYTES_PER_ROW", 16)
    records = np.zeros(10, RESULT_DTYPE)
    records["index"], records["has_image"] = np.arange(10), np.arange(10) % 3 > 0
    images = np.repeat(records["index"][records["has_image"], None], 2, 1).astype(np.float32)
    store = progress_store.ProgressStore(tmp_path / "progress.sqlite")
    store.write("key", SampleResults(records, images))
    batches = list(store.read("key", (2,)))
    assert len(batches) > 1 and sorted(np.concatenate([b.indices for b in batches])) == [*range(10)]
    assert all((batch.images[:, 0] == batch.image_indices).all() for batch in batches)
