"""Suites over a data set: who is attacked next, what is resumed, and when `fast` escalates."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from anf_jax.errors import InputError
from anf_jax.evaluation.checks import attack_checks, model_checks
from anf_jax.evaluation.compiled_model import BARE, adapted, compile_model
from anf_jax.evaluation.engine.batch_sizes import select_batch_size
from anf_jax.evaluation.engine.engine import Engine
from anf_jax.evaluation.engine.results import AttackJobs, SampleResults
from anf_jax.evaluation.engine.verification import FRESH_DRAW_COUNT
from anf_jax.evaluation.inputs import Samples
from anf_jax.evaluation.progress_store import ProgressStore
from anf_jax.evaluation.report import Caveat, Report, StageResult
from anf_jax.evaluation.state import EvaluationState
from anf_jax.evaluation.suites import ONE_STEP, SECOND_OPINION, Stage, stages_for, stages_of
from anf_jax.keys import content_key
from anf_jax.radii import Threat
from anf_jax.runtime.cluster import ALONE, Team
from anf_jax.runtime.memory import halve_batch_size
from anf_jax.runtime.progress import progress

COUNTED_FIELDS = ("forward", "backward", "zero_gradient", "non_finite_gradient")
OUTDONE = 1.5  # Square took this many times more off the margin than gradients could.
SQUARES_REACH = 3  # A short Square attack finds about a quarter of what a long one does.


class AttackedBatch(NamedTuple):
    """Images before and after an attack, and whether the model is right on the attacked ones."""

    indices: np.ndarray
    clean: np.ndarray
    attacked: np.ndarray
    is_correct: np.ndarray


class Evaluator:
    """A model on one set of images. The clean pass and repeated stages are shared by its runs."""

    def __init__(
        self,
        model: Any,
        samples: Samples,
        store: ProgressStore | None = None,
        *,
        seed: int = 0,
        batch_size: int | None = None,
        randomized: bool = False,
        surrogate: Any = None,
        towards: int | None = None,
        team: Team = ALONE,
    ) -> None:
        if not 0 <= seed < 2**32 or (batch_size is not None and batch_size < 1):
            raise InputError("seed must be from 0 to 2**32 - 1, and batch_size at least 1.")
        model, self._surrogate = (adapted(m, samples, randomized) for m in (model, surrogate))
        self.samples, self.store, self.towards = samples, store or ProgressStore(), towards
        self._randomized, self._model_count = randomized, 0
        size = batch_size and min(batch_size, max(len(samples), 256))
        self.engine = Engine(samples, size or select_batch_size(model, samples), seed, team)
        self.load_model(model)

    def load_model(self, model: Any) -> None:
        """Evaluate `model` from now on. The images stay on the device."""
        engine, samples, towards = self.engine, self.samples, self.towards
        model = adapted(model, samples, self._randomized)
        while True:
            try:
                shape = engine.batch_size, *samples.shape
                compiled = compile_model(model, shape, self._randomized, self._surrogate)
                break
            except Exception as error:  # Any other error is raised again.
                engine.batch_size = halve_batch_size(engine.batch_size, error)
        samples.require_labels_below(compiled.class_count)
        if towards is not None and not 0 <= towards < compiled.class_count:
            raise InputError(
                f"towards={towards} is no class. Give 0 to {compiled.class_count - 1}."
            )
        engine.load_model(compiled, samples.labels)
        self._model_count += 1
        self.clean = engine.clean.margins > 0
        self.model_checks = engine.team.leaders(model_checks(engine))
        if any(check.name == "probabilities" for check in self.model_checks):
            engine.model = replace(compiled, returns_probabilities=True)
        if towards is not None:
            targeted = replace(engine.model, target_class=towards)
            engine.load_model(targeted, np.zeros_like(samples.labels))
            engine.clean.margins[samples.labels == towards] = np.inf  # Nowhere to be driven.
            engine.clean.margins[~self.clean] = -np.inf

    def curve(
        self,
        attacks: Sequence[str],
        threats: Sequence[Threat],
        cumulative: bool = True,
        **options: Any,
    ) -> Iterator[Report]:
        """A report for each threat, in ascending order. If `cumulative`, what fell stays fallen."""
        report = None
        for threat in threats:
            smaller = report if cumulative and report and report.norm == threat.norm else None
            yield (report := self.run(attacks, threat, smaller=smaller, **options))

    def run(
        self,
        attacks: Sequence[str],
        threat: Threat,
        *,
        sigma: float | None = None,
        keep_images: bool = False,
        smaller: Report | None = None,
    ) -> Report:
        """Each stage attacks the images that have survived so far."""
        engine, model = self.engine, self.engine.model
        modes = model.gradient_modes
        stages = [s for name in attacks for s in stages_for(modes, name, threat.norm, sigma)]
        if any(stage.attack.uses_gradients for stage in stages):
            model.require_gradient(engine.batch_size)
        state, notes = self._make_state(threat, stages, smaller, keep_images), list(model.notes)
        for stage in stages if threat.eps else ():
            self._apply(stage, state)
        if "fast" in attacks and threat.eps and not model.is_defended:
            notes += self._escalate(state)
        one_step_wins = self._one_step_check(state, counts=len(stages) > 1)
        robust, means = state.margin > 0, None
        if model.randomized:
            means = float(engine.clean.draw_accuracy.mean()), float(state.draw_accuracy.mean())
            notes.append(
                f"Averaged over {FRESH_DRAW_COUNT} fresh draws, the model is right on "
                f"{means[0]:.1%} of the clean images and {means[1]:.1%} of the attacked ones."
            )
        if self.towards is not None:
            notes.append(f"Only images that were driven to class {self.towards} count as broken.")
        elif any(self._lacks_denominator(stage) for stage in state.done):
            notes.append(f"With {model.class_count} classes, the plain margin stood in for DLR.")
        kept = state.adversarial
        improving = int((state.still_improving & robust).sum())
        checks = attack_checks(state.results, len(robust), int(one_step_wins.sum()), improving)
        return Report(
            attacks=tuple(attacks),
            norm=threat.norm,
            eps=threat.eps,
            seed=int(engine.seed),
            clean=self.clean.copy(),
            robust=robust,
            worst_case=robust & ~one_step_wins & (smaller.worst_case if smaller else True),
            mean_accuracy=means,
            broken_by=state.broken_by,
            adversarial=None if kept is None else self.samples.layout.restore(kept),
            labels=self.samples.labels,
            sigma=sigma if any(name.startswith("gaussian") for name in attacks) else None,
            towards=self.towards,
            stages=tuple(state.results),
            checks=(*self.model_checks, *checks),
            notes=tuple(notes),
            caveat=Caveat.BLIND
            if model.is_defended and {s.view for s in stages} == {BARE}
            else None,
        )

    def attack_all(self, stage: Stage, threat: Threat) -> Iterator[AttackedBatch]:
        """Attack every image to the end, right or wrong."""
        jobs = self.make_jobs(stage, np.ones(len(self.clean), bool))
        batches = self.engine.attack(stage, threat, jobs, stop_on_success=False, keep_images=True)
        with progress(None, stage.name, len(jobs), unit="image") as bar:
            for results in batches:
                bar.update(len(results))
                yield AttackedBatch(
                    indices=results.indices,
                    clean=self.samples.stack(results.indices),
                    attacked=results.images,
                    is_correct=results.records["margin"] > 0,
                )

    def _lacks_denominator(self, stage: Stage) -> bool:
        needed = 4 if stage.attack.targets else 3
        return stage.settings().get("loss") == "dlr" and self.engine.model.class_count < needed

    def _make_state(
        self, threat: Threat, stages: list[Stage], smaller: Report | None, keep_images: bool
    ) -> EvaluationState:
        clean, total = self.engine.clean, len(self.clean)
        margin, broken_by = clean.margins.copy(), np.where(self.clean, "", "clean")
        adversarial = None
        if smaller:
            margin[~smaller.robust], broken_by = -np.inf, smaller.broken_by
            if smaller.adversarial is not None:
                adversarial = self.samples.layout.as_pictures(smaller.adversarial).copy()
        elif keep_images:
            adversarial = self.samples.stack(range(total))
        return EvaluationState(
            threat=threat,
            margin=margin,
            by_gradient=margin.copy(),
            target_margins=clean.target_margins.copy(),
            draw_accuracy=clean.draw_accuracy.copy(),
            broken_by=broken_by.astype(object),
            adversarial=adversarial,
            still_improving=np.zeros(total, bool),
            has_invalid_gradient=np.zeros(total, bool),
            uncompiled=list(stages),
        )

    def _escalate(self, state: EvaluationState) -> list[str]:
        """More work for each image whose gradients `fast` doubts, whatever the others showed."""
        raised = {check.name for check in self.model_checks}
        suspects = np.full(len(self.clean), bool(raised & {"probabilities", "randomness"}))
        clean = self.engine.clean.margins.clip(0, 1e30)

        def outdone() -> np.ndarray:
            return clean - state.margin > OUTDONE * (clean - state.by_gradient.clip(-1e30, 1e30))

        doubted = (state.has_invalid_gradient | outdone()) & (state.margin > 0)
        if doubted.any() and not suspects.any():
            for stage in SECOND_OPINION:
                self._apply(stage, state, doubted)
            suspects = outdone() & (state.margin < SQUARES_REACH * (clean - state.margin))
        if not (count := int((suspects & (state.margin > 0)).sum())):
            return []
        suite = "autoattack-rand" if "randomness" in raised else "autoattack"
        for stage in stages_of(suite, state.threat.norm):
            self._apply(stage, state, suspects)
        return [f"fast went on to {suite} for {count} images whose gradients it doubted."]

    def _one_step_check(self, state: EvaluationState, counts: bool) -> np.ndarray:
        """The survivors of many steps that FGSM breaks. A single attack keeps its own verdicts."""
        wins = np.zeros(len(self.clean), bool)
        searched = any(s.is_iterative and s.view != BARE and not s.frugal for s in state.done)
        if searched and not self.engine.model.randomized:
            for results in self._get_stage_results(
                ONE_STEP, state, self.make_jobs(ONE_STEP, state.margin > 0)
            ):
                wins[results.indices] = results.records["margin"] <= 0
        if counts and wins.any():
            self._apply(ONE_STEP, state, wins)
        return wins

    def make_jobs(self, stage: Stage, sample_mask: np.ndarray) -> AttackJobs:
        """Attack each image of `sample_mask` towards all the stage's targets."""
        rank_count = min(stage.attack.targets, self.engine.clean.target_classes.shape[1])
        return AttackJobs.from_mask(sample_mask, max(rank_count, 1))

    def _select_jobs(self, stage: Stage, state: EvaluationState, sample_mask: Any) -> AttackJobs:
        """Select the images that a stage attacks, each with the targets that are within reach."""
        clean = self.engine.clean
        # One unlucky draw says little about a random model, so its first stage takes every image.
        is_chosen = (state.margin > 0) | (self.engine.model.randomized and not state.done)
        is_chosen &= (state.margin < np.inf) & sample_mask
        if stage.reach == math.inf:
            return self.make_jobs(stage, is_chosen)
        before, now = clean.margins[:, None], state.margin[:, None]
        if stage.attack.targets:
            before, now = clean.target_margins, state.target_margins
        is_near = is_chosen[:, None] & (now < stage.reach * (before - now))
        return AttackJobs.from_scores(now, is_near, max(stage.attack.targets, 1))

    def _apply(self, stage: Stage, state: EvaluationState, sample_mask: Any = True) -> None:
        jobs, start_time = self._select_jobs(stage, state, sample_mask), time.monotonic()
        count_before, counts = int((state.margin > 0).sum()), Counter[str]()
        for results in self._get_stage_results(stage, state, jobs):
            counts.update({name: int(results.records[name].sum()) for name in COUNTED_FIELDS})
            state.accumulate_results(stage, results)
        correct_count = int((state.margin > 0).sum())
        state.done.append(stage)
        state.results.append(
            StageResult(
                name=stage.name,
                settings=stage.settings(),
                attacked=len(jobs),
                broken=count_before - correct_count,
                correct=correct_count,
                forward=counts["forward"],
                backward=counts["backward"],
                zero_gradients=counts["zero_gradient"],
                non_finite_gradients=counts["non_finite_gradient"],
                seconds=round(time.monotonic() - start_time, 3),
            )
        )

    def _get_stage_results(
        self, stage: Stage, state: EvaluationState, jobs: AttackJobs
    ) -> Iterator[SampleResults]:
        stages = [*(state.done if stage.reach < math.inf else ()), stage]
        keep_images = state.adversarial is not None
        return self.get_results(stages, state.threat, jobs, keep_images, state.uncompiled)

    def get_results(
        self,
        stages: Sequence[Stage],
        threat: Threat,
        jobs: AttackJobs,
        keep_images: bool,
        uncompiled: list[Stage] | None = None,
    ) -> Iterator[SampleResults]:
        """Yield the last stage's results: the stored ones, and then the engine's for the rest.

        The stages before it are those that decided its `jobs`. If the engine has work to do, it
        first compiles the `uncompiled` stages, and that list is emptied.
        """
        engine, stage = self.engine, stages[-1]
        key, is_pending = (
            content_key(self._get_subject(), stages, threat),
            np.zeros_like(self.clean),
        )
        is_pending[jobs.indices] = True
        stored = self.store.read(key, self.samples.shape)
        for results in stored if engine.team.size == 1 else engine.team.leaders(list(stored)):
            lacks_proof = (results.records["margin"] <= 0) & ~results.records["has_image"]
            results = results.select(is_pending[results.indices] & ~(keep_images & lacks_proof))
            is_pending[results.indices] = False
            yield results
        if not (jobs := jobs.select(is_pending[jobs.indices])):
            return
        if uncompiled:
            engine.compile_stages(uncompiled, threat, len(jobs))
            uncompiled.clear()
        batches = engine.attack(
            stage, threat, jobs, stop_on_success=not stage.attack.minimal, keep_images=keep_images
        )
        with progress(None, stage.name, len(jobs), unit="image") as bar:
            for results in batches:
                self.store.write(key, results)
                bar.update(len(results))
                yield results
        self.store.commit()

    def _get_subject(self) -> Any:
        """A temporary store has one set of images, and one model at a time."""
        if not self.store.path:
            return self._model_count
        engine = self.engine
        return engine.model.fingerprint, self.samples.fingerprint, int(engine.seed), self.towards
