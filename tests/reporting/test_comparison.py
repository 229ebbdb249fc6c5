from dataclasses import dataclass

import numpy as np
import pytest

from anf_jax.evaluation.records import Attacked, Defense, OracleScore, Record, Score
from anf_jax.evaluation.report import Caveat, Check, StageResult
from anf_jax.reporting.differences import mcnemar
from anf_jax.reporting.labels import labelled, recipes_table
from anf_jax.reporting.papers import Claim
from tests.reporting.made_up import SUBJECT, attacked, clean, opening, run_of, tables, verdicts


def seeds_of(recipe, counts, **fields):
    return [
        run_of(
            f"{recipe}{seed}",
            clean(seed=seed, **fields),
            attacked(count, seed=seed, **fields),
            recipe=recipe,
            changes={"train.objective": recipe},
        )
        for seed, count in enumerate(counts)
    ]


def test_mcnemar_counts_only_the_images_that_differ():
    first, second = np.arange(100) < 50, (np.arange(100) < 41) | (np.arange(100) == 99)
    assert mcnemar(first, second) == (9, 1, pytest.approx(2 * 11 / 1024))
    assert mcnemar(first, first) == (0, 0, 1)


def test_other_radii_get_other_columns_and_other_images_other_tables():
    first, second = tables(
        run_of("a", attacked(15)),
        run_of("b", attacked(5)),
        run_of("c", attacked(9, norm="l1", eps=12)),
        run_of("d", attacked(7, data_fingerprint="b")),
    )
    assert first["accuracy"].header[2:] == ["Robust at L-inf 1/255", "Robust at L1 12"]
    assert first["accuracy"].rows[2][2:] == ["not run", "45.0 (25.8 to 65.8)"]
    assert first["paired"].rows == [
        ["a", "b", "robust at L-inf 1/255", "+50.0", "10", "0", "0.002"]
    ]
    assert [row[0] for row in second["accuracy"].rows] == ["d"]


def test_the_headline_is_the_worst_case_for_each_image():
    check = Check("zero-gradients", "The gradient was zero.")
    others = attacked(0, "aimed", towards=1), attacked(1, "gaussian", eps=1.0, sigma=0.1)
    attacks = attacked(10, "fgsm"), attacked(range(4, 14), checks=(check,))
    run = run_of("a", clean(), *attacks, *others, changes={})
    title, sentences, doubts = opening(run)
    assert title == "Robustness of ResNet-20 on pets"
    assert sentences == (
        "On 20 test images of pets, ResNet-20 has 90.0% clean accuracy and 30.0% robust accuracy "
        "(95% interval 14.5 to 51.9) at L-inf 1/255, under the worst case of fgsm and pgd."
    )
    assert all(words in doubts for words in (check.message, "No suite", "Only 20 images"))
    header = tables(run)[0]["attacks"].header
    assert header == ["Attack", "L-inf 1/255", "sigma 0.1", "L-inf 1/255 towards dog"]


def test_neither_a_blind_attacker_nor_an_oracle_is_the_headline():
    defended, score = {"defense": Defense("lm-cca")}, Score(verdicts=verdicts(20))
    blind = attacked(17, "paper-pgd20", caveat=Caveat.BLIND, **defended)
    scores = {"settings": {}, "clean_as_published": score, "clean_without_attack": score}
    oracle = attacked(19, kind=OracleScore, caveat=Caveat.ORACLE, defense=Defense("o"), **scores)
    run = run_of("a", clean(**defended), blind, oracle)
    assert "90.0% clean accuracy. There is no robust accuracy to quote" in opening(run)[1]
    (found,) = tables(run)
    assert [row[2] for row in found["accuracy"].rows] == ["blind attacker only"]
    cells = [cell for row in found["attacks"].rows for cell in row[2:] if cell]
    assert [cell.partition(") ")[2] for cell in cells] == ["blind attacker", "oracle", "oracle"]
    _, sentences, doubts = opening(run, run_of("b", clean(), attacked(2)))
    assert "b has 90.0% clean accuracy and 10.0% robust" in sentences and "Not ranked" in doubts


def test_seeds_are_one_row_and_recipes_are_compared_with_recipes():
    runs = *seeds_of("standard", (2, 3, 4)), *seeds_of("trades", (12, 14, 16))
    (found,) = tables(*runs)
    assert found["accuracy"].rows == [
        ["standard training", "3", "90.0 ± 0.0", "15.0 ± 5.0"],
        ["trades training", "3", "90.0 ± 0.0", "70.0 ± 10.0"],
    ]
    same, lead = found["paired"].rows
    assert same[2:] == ["clean", "+0.0", "1", ""]
    assert lead[3:] == ["-55.0", "under 0.0001", "0.0037"]
    assert "images or of seeds is unlikely to explain the gap (p = 0.0037)" in opening(*runs)[1]


def test_a_copy_is_no_further_seed_and_a_missing_seed_leaves_no_mean():
    first, second = seeds_of("standard", (2, 3))
    options = {"recipe": "standard", "changes": {}}
    copy, late = run_of("copy", clean(), **options), run_of("late", clean(seed=2), **options)
    rows = tables(first, second, copy, late)[0]["accuracy"].rows
    assert [(row[0], row[1], row[3]) for row in rows] == [
        ("ResNet-20 (standard0)", "3", "run for 2 of 3 seeds"),
        ("ResNet-20 (copy)", "1", "not run"),
    ]


def test_a_label_has_what_differs_and_a_table_has_the_rest():
    def runs(*changes):
        return labelled([run_of(str(n), clean(), changes=c) for n, c in enumerate(changes)])

    few = runs({}, {"train.learning_rate": 0.5, "train.eps": "linf:1/255"})
    assert few[1].label == "learning rate 0.5, train eps linf:1/255"
    many = {"model.backbone": "vgg16", "train.momentum": 0, "train.delta": 1, "model.width": 3}
    assert [run.label for run in runs({}, many)] == ["ResNet-20", "VGG-16"]
    assert {row[0] for row in recipes_table(runs({}, many)).rows} == set(many)


def test_the_paper_has_a_column_of_its_own():
    claim = Claim("Someone", {("pgd", 1 / 255): 61.5, ("pgd", 0.5): 1.0, ("clean", 0.0): 80.0})
    (found,) = tables(
        run_of("a", clean(), attacked(10), attacked(3, towards=0), claim=lambda *_: claim)
    )
    assert found["accuracy"].header[2] == "Paper: clean"
    assert found["attacks"].header[1:3] == ["L-inf 1/255", "Paper: L-inf 1/255"]
    assert found["attacks"].rows == [["pgd", "50.0 (29.9 to 70.1)", "61.50", "15.0 (5.2 to 36.0)"]]


def test_models_with_their_own_preprocessing_share_a_table():
    def model(name, framing, **fields):
        fields.setdefault("data_fingerprint", name)
        labels = fields.pop("labels", (0, 1) * 10)
        records = clean(labels=labels, **fields), attacked(5, **fields)
        return run_of(name, *records, framing=framing, recipe=name[0])

    first, second = tables(
        model("a", "224"), model("b", "256"), model("c", "8", labels=(1, 0) * 10)
    )
    assert len(first["accuracy"].rows) == 2 and len(second["accuracy"].rows) == 1
    assert "its own preprocessing" in first["accuracy"].notes[-1] and "paired" in first
    # Nothing says that these are the same photographs.
    for data, framing in [("arrays", "256"), ("pets", "224")]:
        assert (
            "paired" not in tables(model("a", "224", data=data), model("b", framing, data=data))[0]
        )
    (seeds,) = tables(model("a0", "224"), model("a1", "224", seed=1))
    assert len(seeds["accuracy"].rows) == 2 and "±" not in seeds["accuracy"].text()


def test_worst_cases_of_other_attacks_are_not_compared():
    runs = run_of("a", attacked(9, "fgsm"), attacked(1, "fast")), run_of("b", attacked(8, "fgsm"))
    assert [row[2:4] for row in tables(*runs)[0]["paired"].rows] == [
        ["fgsm at L-inf 1/255", "+5.0"]
    ]
    _, sentences, doubts = opening(*runs)
    assert "gap" not in sentences and "not all face the same attacks" in doubts


def test_stages_and_the_weakest_classes():
    stages = tuple(StageResult(name, {}, *[0] * 8) for name in ("first", "idle", "last"))
    broken = {"last": [8, 9], "first": list(range(10, 18))}
    suite = attacked(8, "fast", stages=stages, broken_by=broken)
    (found,) = tables(run_of("a", clean(), suite))
    assert [row[1:] for row in found["stages"].rows] == [
        ["first", "18", "8", "10"],
        ["idle", "10", "0", "10"],
        ["last", "10", "2", "8"],
    ]
    assert found["classes"].rows[:3] == [
        ["fox", "5", "100.0", "0.0"],
        ["owl", "5", "60.0", "0.0"],
        ["dog", "5", "100.0", "60.0"],
    ]
    assert "classes" not in tables(run_of("a", clean(labels=()), suite))[0]


def test_records_of_unknown_kinds_are_passed_over():
    @dataclass(frozen=True, kw_only=True)
    class Blurred(Attacked):
        pass

    known = clean(), attacked(10)
    unknown = Record(**SUBJECT), attacked(3, "blur", eps=0.5, kind=Blurred)
    assert tables(run_of("a", *known, *unknown)) == tables(run_of("a", *known))
