"""The table that ends a job: our numbers with their intervals, the paper's in a column apart."""

from collections.abc import Sequence

from anf_jax.evaluation.records import Attacked, Denoising, OracleScore, Record, Score, Trial
from anf_jax.reporting.papers import Claim
from anf_jax.reporting.tables import Table
from anf_jax.reporting.wording import caveat_label, radius_of, remarks_on


def summary(title: str, records: Sequence[Record], claim: Claim | None) -> str:
    """Of one checkpoint under one defence."""
    paper, rows = claim or Claim("", {}), []

    def add(name: str, radius: str, score: Score, claimed: float | None, label: str) -> None:
        numbers = f"{score.accuracy:.2%}", "{:.1%} to {:.1%}".format(*score.interval)
        beside = "" if claimed is None else f"{claimed:.2f}%"
        rows.append([name, radius, *numbers, str(score.total), beside, label])

    for record in records:
        if isinstance(record, Trial) and isinstance(record, Score):
            add(
                record.attack, radius_of(record), record, paper.beside(record), caveat_label(record)
            )
        elif isinstance(record, Score):
            add("clean", "", record, paper.beside(record), caveat_label(record))
        if isinstance(record, Attacked) and len(record.stages) > 1:
            for stage in record.stages:
                left = f"{stage.correct / record.total:.2%}"
                rows.append([f"  after {stage.name}", "", left, "", "", "", ""])
    for oracle in [record for record in records if isinstance(record, OracleScore)][:1]:
        clean = oracle.as_clean()
        add("clean, as in the paper", "", clean, paper.beside(clean), "oracle")
        add("clean, using no attack", "", oracle.clean_without_attack, None, "oracle")
    remarks = [remark for record in records for remark in remarks_on(record)]
    remarks += [_denoising(record, paper) for record in records if isinstance(record, Denoising)]
    remarks += [f"Paper: {claim.source}, on the whole test set."] if claim else []
    header = ["", "radius", "accuracy", "95% interval", "images", "paper", ""]
    return "\n" + Table(title, header, rows, list(dict.fromkeys(remarks)), keys=2).trimmed().text()


def _denoising(record: Denoising, paper: Claim) -> str:
    def pair(*numbers: float | None) -> str:
        texts = ("infinite" if number is None else f"{number:.1f}" for number in numbers)
        return "{} at the input, {} after the first block".format(*texts)

    numbers = [paper.beside(record, f"mpsnr_{place}") for place in ("input", "first_block")]
    claimed = " The paper has {} and {}.".format(*numbers) if all(numbers) else ""
    return (
        f"Signal to attack noise (mPSNR) under {record.attack} at {radius_of(record)}: "
        f"{pair(record.mpsnr_input, record.mpsnr_first_block)}.{claimed} "
        f"Free of scale: {pair(record.ratio_input, record.ratio_first_block)}."
    )
