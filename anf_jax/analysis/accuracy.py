"""Verdicts as the attack's radius, or the noise's deviation, grows. The first row is clean."""

import numpy as np

from anf_jax.analysis.study import Arrays, Plan, Study
from anf_jax.radii import UNCONFINED, Threat


def against_radius(study: Study) -> Plan:
    section = study.settings.analysis
    images = study.images.first(section.samples)

    def compute() -> Arrays:
        evaluator = study.evaluator(study.defended, images)
        reports = evaluator.curve([section.attack], [Threat("linf", eps) for eps in section.radii])
        return {"verdicts": np.array([evaluator.clean, *(r.worst_case for r in reports)])}

    return Plan(images, study.depends_on(radii=section.radii), compute, through_defense=True)


def against_noise(study: Study) -> Plan:
    sigmas = study.settings.analysis.sigmas
    images = study.images.first(study.settings.analysis.samples)

    def compute() -> Arrays:
        evaluator = study.evaluator(study.defended, images)
        reports = (evaluator.run(["gaussian"], UNCONFINED, sigma=sigma) for sigma in sigmas)
        return {"verdicts": np.array([evaluator.clean, *(report.robust for report in reports)])}

    settings = {"sigmas": sigmas, "seed": study.settings.seed}
    return Plan(images, settings, compute, through_defense=True)
