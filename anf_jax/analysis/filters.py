"""The first layer's filters."""

from anf_jax.analysis.study import Plan, Study


def plan(study: Study) -> Plan:
    return Plan(
        study.images.first(1),
        {},
        lambda: {"kernel": study.bare.variables["params"]["first"]["kernel"]},
    )
