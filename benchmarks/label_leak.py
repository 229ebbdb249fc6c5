"""How much of oracle LM's accuracy is the attacker's label, read back out of the mask.

The paper's blind PGD-20 is given the true label, the network's own guess, or a wrong label.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import anf_jax
from anf_jax.attacks.losses import cross_entropy
from anf_jax.attacks.pgd import ascend
from anf_jax.attacks.threat import Ball
from anf_jax.defenses.oracles import MaskingOracle
from anf_jax.models.batching import as_pixels, in_chunks
from benchmarks.reference import parser, print_row

EPS, STEPS, STEP_SIZE = 8 / 255, 20, 2 / 255
CLASSES = 10


@jax.jit
def answers(oracle: MaskingOracle, images: Array, told: Array, keys: Array) -> Array:
    """The oracle's class for each attacked image, and for each clean one under that mask."""

    def consult(clean: Array, told: Array, keys: Array) -> Array:
        ball, model = Ball(clean, EPS), anf_jax.accelerated(oracle.bare)
        start = ball.random_inside(keys)
        path = ascend(lambda x: cross_entropy(model(x), told), start, ball, STEPS, STEP_SIZE)
        with jax.default_matmul_precision("highest"):
            logits = anf_jax.accelerated(oracle.consult)(clean, path[-1])
        return jnp.stack([logits.attacked, logits.clean_as_published], 1).argmax(2)

    return in_chunks(oracle, consult, as_pixels(images), told, keys)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("model", nargs="?", default="pretrained:cifar10_lm_cca")
    arguments.add_argument("--images", type=int, default=2000)
    flags = arguments.parse_args()
    anf_jax.configure_process(progress=False)
    defended = anf_jax.load(flags.model, defense="lm-cca")
    oracle = MaskingOracle(defended.bare, defended.k)
    images, labels = flags.reference.images(flags.images)
    keys = jax.random.split(jax.random.key(0), len(labels))
    guesses = np.asarray(defended.bare(images)).argmax(1)
    wrong = (labels + np.random.default_rng(0).integers(1, CLASSES, len(labels))) % CLASSES
    print(f"With no attack and no mask, {(guesses == labels).mean():.1%} are right.")
    print_row("The attack is told", "Right, attacked", "Right, clean", "Answers what it was told")
    for name, told in {
        "The true label": labels,
        "The guess": guesses,
        "A wrong one": wrong,
    }.items():
        attacked, clean = np.asarray(answers(oracle, images, told.astype(np.int32), keys)).T
        shares = attacked == labels, clean == labels, attacked == told
        print_row(name, *(f"{100 * share.mean():.1f}" for share in shares))


if __name__ == "__main__":
    main()
