"""From a workdir back to a classifier, with its test-time defence and the user's own parts."""

from typing import Any

import jax

from anf_jax.config.settings import Masking, Settings
from anf_jax.data.dataset import fingerprint
from anf_jax.defenses.oracles import ORACLES
from anf_jax.defenses.test_time import DEFENSES
from anf_jax.errors import InputError, require_known
from anf_jax.evaluation.records import Defense
from anf_jax.keys import content_key
from anf_jax.models.classifier import Classifier
from anf_jax.models.network import variable_shapes
from anf_jax.registry import ADDED
from anf_jax.runs.assembly import build_network
from anf_jax.runs.workdir import Origin, Workdir

CHECKPOINTS = ("best", "last")


def restore(workdir: Workdir, checkpoint: str) -> tuple[Any, int]:
    """The bare network of the `best` or `last` checkpoint, and its step. Nothing is written."""
    require_known("checkpoint", checkpoint, CHECKPOINTS)
    settings, origin = workdir.describe()
    if origin.model:
        if workdir.guest is None:
            raise InputError(f"{workdir.path} has the results of {origin.model}, not its weights.")
        return workdir.guest, 0
    require_parts(origin, backbone=settings.model.backbone)
    network = build_network(settings.model, origin.image_shape, len(origin.class_names))
    step = workdir.checkpoints.step(checkpoint) or 0
    shapes = variable_shapes(network, origin.image_shape)
    weights = jax.device_put(workdir.checkpoints.arrays(step, "weights", shapes))
    framing = origin.framing(settings)
    return Classifier(network, weights, origin.class_names, framing), step


def current_weights(workdir: Workdir) -> dict[str, tuple[int, str]]:
    """Each checkpoint's step and digest. This needs no network, so none of the user's parts."""
    if (origin := workdir.describe()[1]).model:
        return dict.fromkeys(CHECKPOINTS, (0, origin.imported_weights))
    steps = {choice: workdir.checkpoints.step(choice) or 0 for choice in CHECKPOINTS}
    digests = {
        step: fingerprint(jax.tree.leaves(workdir.checkpoints.arrays(step, "weights")))
        for step in set(steps.values())
    }
    return {choice: (step, digests[step]) for choice, step in steps.items()}


def defend(bare: Any, defense: str, masking: Masking) -> Any:
    if defense in ORACLES:
        raise InputError(
            f"{defense} needs the clean image, so it is not a classifier. Pass defense= with one "
            f"of {', '.join(DEFENSES)}; --mode=eval scores oracles."
        )
    return DEFENSES.get_part(defense)(bare, masking)


def describe_defense(bare: Any, name: str, masking: Masking) -> Defense:
    built = ORACLES[name](bare, masking) if name in ORACLES else defend(bare, name, masking)
    if name == "none" or ("defense", name) in ADDED:
        return Defense(name)
    return Defense(name, getattr(built, "k", None), getattr(built, "counter_attack", None))


def added_code(*settings: Any, **names: str) -> str:
    """A digest of those of the named parts that are the user's own; empty if none is."""
    parts = [ADDED[named][0] for named in names.items() if named in ADDED]
    return content_key(parts, settings) if parts else ""


def added_files(settings: Settings) -> dict[str, str]:
    named = [("backbone", settings.model.backbone), ("objective", settings.train.objective)]
    named += [("defense", name) for name in settings.eval.defense]
    named += [("attack", name.partition(":")[0]) for name in settings.eval.attacks]
    return {" ".join(part): ADDED[part][1] for part in named if part in ADDED}


def require_parts(origin: Origin, **names: str) -> None:
    """A workdir never runs code, so it only says where a missing part came from."""
    for kind, name in names.items():
        if (file := origin.parts.get(f"{kind} {name}")) and (kind, name) not in ADDED:
            raise InputError(
                f"This run needs the {kind} {name!r}, which {file} defined. Pass --config={file}, "
                f"or in Python first call anf_jax.register({kind!r}, {name!r}, ...)."
            )
