import numpy as np
import pytest

from anf_jax.evaluation.engine.results import NO_RANK, AttackJobs
from anf_jax.evaluation.engine.scheduler import RUN_DTYPE, Runs, Scheduler


@pytest.mark.parametrize("seed", range(20))
def test_results_are_those_of_running_in_order_whatever_order_runs_end_in(seed):
    generator, restart_count = np.random.default_rng(seed), 2
    rank_counts = generator.integers(1, 4, 12)
    ranks = np.where(np.arange(3) < rank_counts[:, None], [2, 0, 1], NO_RANK)
    margins = generator.normal(1, 1, (12, 6)).astype(np.float32)
    scheduler = Scheduler(AttackJobs(np.arange(12) + 5, ranks), restart_count, (1,), True)

    running, results = np.zeros((2, 0), int), []
    while not scheduler.is_finished:
        started = scheduler.take_runs(generator.integers(1, 8), generator.integers(0, 30))
        running = np.concatenate([running, started], 1)
        has_ended = generator.random(running.shape[1]) < 0.4
        ended, running = Runs(*running[:, has_ended]), running[:, ~has_ended]
        records = np.zeros(len(ended.rows), RUN_DTYPE)
        records["margin"] = records["target_margin"] = margins[ended]
        records["forward"] = 1
        scheduler.finish_runs(ended, records)
        is_kept = scheduler.find_best_runs(ended, "margin") & (records["margin"] <= 0)
        scheduler.store_images(ended.rows[is_kept], margins[ended][is_kept, None])
        running = running[:, ~scheduler.cancel_superseded_runs(Runs(*running))]
        results.append(scheduler.pop_results()[0])

    records = np.concatenate([batch.records for batch in results])
    images = {
        n: x for batch in results for n, x in zip(batch.image_indices, batch.images, strict=True)
    }
    assert sorted(records["index"]) == list(range(5, 17))
    for record in records:
        row = record["index"] - 5
        in_order = margins[row, : restart_count * rank_counts[row]]
        counted = in_order[: np.argmax(in_order <= 0) + 1] if in_order.min() <= 0 else in_order
        assert (record["margin"], record["forward"]) == (counted.min(), len(counted))
        assert record["target_margins"][2] == counted[:restart_count].min()
        assert images.get(record["index"]) == (counted[-1] if counted[-1] <= 0 else None)


def test_jobs_take_the_lowest_eligible_scores():
    scores = np.array([[3.0, 1, 2], [1, 2, 3], [5, 4, 0]])
    is_eligible = np.array([[1, 1, 1], [0, 0, 0], [1, 0, 0]], bool)
    jobs = AttackJobs.from_scores(scores, is_eligible, limit=2)
    assert jobs.indices.tolist() == [0, 2]
    assert jobs.target_ranks.tolist() == [[1, 2], [0, NO_RANK]]
