"""The quickstart's data: UCI's handwritten digits (Alpaydin and Kaynak), from scikit-learn."""

import numpy as np

from anf_jax.data.records import Layout, Records

ENLARGEMENT = 3
TEST_IMAGES = 360


def read_digits() -> Layout:
    from sklearn.datasets import load_digits  # Slow to import, and needed only here.

    digits = load_digits()
    images = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    images = images.repeat(ENLARGEMENT, 1).repeat(ENLARGEMENT, 2)[..., None]
    splits = {
        split: Records.of_array("digits", images[rows], digits.target[rows])
        for split, rows in [("train", slice(-TEST_IMAGES)), ("test", slice(-TEST_IMAGES, None))]
    }
    return Layout("scikit-learn's digits", splits)
