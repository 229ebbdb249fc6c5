"""Attack names, and the stages that each stands for."""

import math
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from anf_jax.attacks.apgd import APGD
from anf_jax.attacks.fab import FAB
from anf_jax.attacks.gaussian import Gaussian
from anf_jax.attacks.pgd import FGSM, PGD
from anf_jax.attacks.protocol import MOST_TARGETS, Attack
from anf_jax.attacks.square import Square
from anf_jax.errors import InputError, require_known
from anf_jax.evaluation.compiled_model import BARE, STRAIGHT, THROUGH
from anf_jax.radii import listed, parse_radius
from anf_jax.registry import Registry

TUNABLE = ("steps", "restarts", "targets", "eot", "step_size")


@dataclass(frozen=True)
class Stage:
    """An attack on one view of the model.

    It takes only what is within reach: images, or for a targeted attack their rivals, whose
    remaining lead is under `reach` times what earlier stages took off it. That depends on no other
    image. A `frugal` stage has only its successes judged.
    """

    name: str
    attack: Attack
    view: str = THROUGH
    reach: float = math.inf
    frugal: bool = False

    @property
    def is_iterative(self) -> bool:
        return self.attack.uses_gradients and self.attack.steps > 1

    def settings(self) -> dict[str, Any]:
        attack: Any = self.attack
        reach = {"reach": self.reach} if self.reach < math.inf else {}
        own = {name: value for name, value in asdict(attack).items() if value is not None}
        return {"method": type(attack).__name__, **own, "view": self.view, **reach}


ONE_STEP = Stage("fgsm", FGSM)
APGD_CE = Stage("apgd-ce", APGD("ce"))
APGD_DLR = Stage("apgd-dlr", APGD("dlr"))
APGD_T = Stage("apgd-t", APGD("dlr", targets=MOST_TARGETS))
FAB_ALL = Stage("fab", FAB())
FAB_T = Stage("fab-t", FAB(targets=MOST_TARGETS))
SQUARE = Stage("square", Square())
SECOND_OPINION = (
    Stage("restarts", APGD("ce", steps=5, restarts=5), frugal=True),
    Stage("square-again", Square(steps=100, rescale=True), frugal=True),
)
TRANSFER = Stage("transfer-ce", APGD("ce"), BARE)


def _with(stage: Stage, **settings: float) -> Stage:
    attack: Any = stage.attack
    return replace(stage, attack=replace(attack, **settings))


def _paper_pgd(steps: int) -> Stage:
    return Stage(f"paper-pgd{steps}", PGD(steps, last_iterate=True), BARE)


_SINGLE = {
    "fgsm": ONE_STEP,
    "pgd": Stage("pgd", PGD(step_share=1.0, anneal=True)),
    "pgd-foolbox": Stage("pgd-foolbox", PGD(40, 1 / 30, last_iterate=True)),
    "apgd": APGD_CE,
    "apgd-ce": APGD_CE,
    "apgd-dlr": APGD_DLR,
    "apgd-t": APGD_T,
    "fab": FAB_ALL,
    "fab-t": FAB_T,
    "square": SQUARE,
    "gaussian": Stage("gaussian", Gaussian()),
    "transfer": TRANSFER,
    "paper-pgd20": _paper_pgd(20),
    "paper-pgd40": _paper_pgd(40),
}
ATTACKS = Registry[Stage | Attack]("attack", _SINGLE)
FOOLBOX_L2 = Stage("pgd-foolbox", PGD(50, 0.025, last_iterate=True))
L1_AUTOATTACK = (
    _with(APGD_CE, restarts=5, large_radii=True),
    _with(APGD_T, targets=5, large_radii=True),
    *(FAB_T, SQUARE),
)

SUITES: dict[str, tuple[Stage, ...]] = {
    "clean": (),
    "autoattack": (APGD_CE, APGD_T, FAB_T, SQUARE),
    "autoattack-plus": (
        *(_with(stage, restarts=5) for stage in (APGD_CE, APGD_DLR, FAB_ALL)),
        *(SQUARE, APGD_T, FAB_T),
    ),
    "autoattack-rand": (_with(APGD_CE, eot=20), _with(APGD_DLR, eot=20)),
    "fast": (
        Stage("opening", APGD("ce", steps=6), frugal=True),
        # Every rival is weighed on every image: on an adversarially trained model, little progress
        # towards one class says nothing about the next.
        Stage("scout", APGD("margin", steps=0, targets=MOST_TARGETS), frugal=True),
        Stage("probe", APGD("margin", steps=3, targets=MOST_TARGETS), reach=0.3, frugal=True),
        Stage("press", APGD("margin", steps=15, targets=3), reach=0.5, frugal=True),
        Stage("insist", APGD("margin", steps=50, targets=2), reach=0.15, frugal=True),
        Stage("last", APGD("margin", steps=100, restarts=2, targets=2), reach=0.04, frugal=True),
        Stage("square-check", Square(steps=10, rescale=True), frugal=True),
    ),
    "adaptive-fast": (
        Stage("transfer-ce", APGD("ce", steps=10), BARE),
        Stage("transfer-t", APGD("margin", steps=8, targets=3), BARE),
        Stage("bpda-ce", APGD("ce", steps=10), frugal=True),
        Stage("soft-mask", APGD("ce", steps=20), "soft-mask", reach=1.0, frugal=True),
        Stage("bpda-t", APGD("margin", steps=15, targets=2), reach=0.5, frugal=True),
        Stage("path-averaged", APGD("ce", steps=15), "path", reach=0.3, frugal=True),
        Stage("bpda-long", APGD("ce", steps=60), reach=0.15, frugal=True),
        Stage("soft-mask-long", APGD("ce", steps=70), "soft-mask", frugal=True),
        Stage("square", Square(steps=60, rescale=True), reach=0.3, frugal=True),
    ),
    "adaptive": (
        TRANSFER,
        Stage("transfer-t", APGD("dlr", steps=50, targets=MOST_TARGETS), BARE),
        Stage("bpda-ce", APGD("ce")),
        Stage("bpda-t", APGD("dlr", steps=50, targets=3)),
        Stage("path-averaged", APGD("ce", steps=50), "path"),
        Stage("soft-mask", APGD("ce"), "soft-mask"),
        Stage("square", Square(steps=1000, rescale=True)),
    ),
}


def attack_names(attacks: str | Iterable[str]) -> tuple[str, ...]:
    """Checked, and without repeats."""
    names = tuple(dict.fromkeys(map(str, listed(attacks))))
    for name in names:
        stages_of(name)
    return names


def stages_of(name: str, norm: str = "linf", sigma: float | None = None) -> tuple[Stage, ...]:
    """Read a name such as `autoattack`, `pgd`, or `apgd:steps=200:restarts=5`."""
    base, *options = name.split(":")
    found = Registry[Any]("attack", ATTACKS | SUITES).get_part(base)
    if base in SUITES:
        if options:
            raise InputError(f"{base} has a fixed budget. Give settings to single attacks.")
        return _suite_in_l1(base) if norm == "l1" else found
    stage = found if isinstance(found, Stage) else Stage(base, found)
    if (base, norm) == ("pgd-foolbox", "l2"):
        stage = FOOLBOX_L2
    if norm == "l1" and base in _SINGLE and isinstance(stage.attack, APGD):
        stage = _with(stage, large_radii=True)
    if base == "gaussian":
        stage = replace(stage, attack=Gaussian(sigma))
    for option in options:
        stage = _tuned(stage, option)
    return (stage,)


def stages_for(
    views: Collection[str], name: str, norm: str = "linf", sigma: float | None = None
) -> list[Stage]:
    """For a model with these views. `adaptive` has a stage for each that it has."""
    if name.partition(":")[0] == "transfer" and BARE not in views:
        raise InputError(
            "transfer needs a second model to attack: a surrogate, or the network behind a "
            "test-time defence. To attack this model itself, use apgd."
        )
    name = "adaptive-fast" if name == "fast" and BARE in views else name
    stages = [stage for stage in stages_of(name, norm, sigma) if stage.view in (BARE, *views)]
    if STRAIGHT in views:
        direct = (
            stage for stage in stages if stage.attack.uses_gradients and stage.view == THROUGH
        )
        stages[:0] = [replace(s, name=f"{s.name}, {STRAIGHT}", view=STRAIGHT) for s in direct]
    others = (
        set(views) - {BARE, *(stage.view for stage in stages)}
        if name.startswith("adaptive")
        else ()
    )
    return [
        *stages[:-1],
        *(Stage(view, stages[0].attack, view) for view in sorted(others)),
        *stages[-1:],
    ]


def single_stage(name: str, norm: str = "linf") -> Stage:
    if name in SUITES:
        raise InputError(f"{name} is a suite. Name a single attack here, such as pgd.")
    return stages_of(name, norm)[0]


def _suite_in_l1(name: str) -> tuple[Stage, ...]:
    """Ascent is slower in L1 and early estimates are rougher, so `fast` allows more for both."""
    if name == "fast":
        return tuple(
            replace(_with(stage, steps=2 * stage.attack.steps), reach=3 * stage.reach)
            if stage.reach < math.inf and stage.attack.uses_gradients
            else stage
            for stage in SUITES[name]
        )
    return L1_AUTOATTACK if name == "autoattack" else SUITES[name]


def _tuned(stage: Stage, option: str) -> Stage:
    setting, _, value = option.partition("=")
    attack: Any = stage.attack
    tunable = [f.name for f in fields(attack) if f.name in TUNABLE and getattr(attack, f.name) != 0]
    require_known(f"setting of {stage.name}", setting, tunable)
    if setting == "step_size":
        return _with(stage, step_size=parse_radius(value, setting, "l2"))
    most = MOST_TARGETS if setting == "targets" else 10**6
    if not (value.isdecimal() and 1 <= int(value) <= most):
        raise InputError(f"{option} is not valid: give {setting} a whole number from 1 to {most}.")
    return _with(stage, **{setting: int(value)})
