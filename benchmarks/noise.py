"""Clean-trained networks under several readings of "Gaussian noise of 16/255"."""

import numpy as np

import anf_jax
from benchmarks.reference import parser, print_row

SIGMA = np.float32(16 / 255)


def main() -> None:
    flags = parser(__doc__).parse_args()
    anf_jax.configure_process(progress=False)
    images, labels = flags.reference.images(1000)
    clean, rng = images / np.float32(255), np.random.default_rng(0)
    normal = SIGMA * rng.standard_normal(clean.shape, np.float32)
    uniform = SIGMA * rng.uniform(-1, 1, clean.shape).astype(np.float32)
    readings = {
        "Gaussian": normal,
        "Cut off at sigma": normal.clip(-SIGMA, SIGMA),
        "Uniform": uniform,
        "Half the sigma": normal / 2,
    }
    print_row("Model", "Clean", "Gaussian, if also right when clean", *readings)
    for name in ("resnet20_baseline", "resnet20_idelbayev"):
        model = flags.reference.model(name)
        right = [
            np.asarray(model((clean + noise).clip(0, 1))).argmax(1) == labels
            for noise in (0, *readings.values())
        ]
        right.insert(1, right[0] & right[1])
        print_row(name, *(f"{100 * mask.mean():.1f}" for mask in right))


if __name__ == "__main__":
    main()
