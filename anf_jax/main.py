"""The command line: flags in, one library call out."""

import argparse
import errno
import logging
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import anf_jax
from anf_jax.config.files import fields_in, run_name
from anf_jax.config.flags import parse_flags
from anf_jax.config.parsing import Fields, fields_of, parse
from anf_jax.config.settings import Settings
from anf_jax.config.tables import shipped_tables, sweep_table
from anf_jax.errors import InputError, require_known
from anf_jax.radii import listed
from anf_jax.runtime.process import configure_process


def _start(flags: argparse.Namespace) -> None:
    """Start JAX, alone or with the other processes. Only the first of those prints."""
    configure_process(cores_as_devices=not flags.coordinator)
    if flags.coordinator:
        from anf_jax.runtime.cluster import Team, join

        join(flags.coordinator, flags.processes, flags.process)
        if not Team.everyone().leads:
            logging.getLogger("anf_jax").setLevel(logging.ERROR)


def _job(flags: argparse.Namespace, changes: Fields) -> tuple[Settings, str]:
    """The settings are the config's, or else the stored run's, or else those of shipped weights."""
    from anf_jax.runs.importing import classifier_in, is_weights
    from anf_jax.runs.workdir import Workdir

    if not (flags.config or flags.workdir or flags.model):
        raise InputError("Give --config for a new run, as in --config=quickstart, or a --workdir.")
    workdir = flags.workdir or f"runs/{run_name(flags.model or flags.config)}"
    if flags.config:
        fields = fields_in(flags.config)
    elif not flags.model or Workdir(workdir).holds_run():
        fields = fields_of(Workdir(workdir).describe()[0])
        if flags.mode != "train":
            fields["model.weights"] = ""  # The workdir has its own copy.
    else:
        fields = fields_of(classifier_in(flags.model)[1]) if is_weights(flags.model) else {}
        if not fields and "data.source" not in changes:
            raise InputError("Say which images to use, as in --config.data.source=photos.")
    return parse(fields | changes), workdir


def _run(flags: argparse.Namespace, changes: Fields) -> None:
    log, model = logging.getLogger("anf_jax"), flags.model or None
    if flags.mode in ("table", "sweep"):
        _run_table(flags, changes)
    elif flags.mode == "report":
        log.info(f"The report is {anf_jax.report(flags.workdir or 'runs', flags.output)}")
    elif flags.mode == "analyze":
        log.info(f"The report is {anf_jax.analyze(*_job(flags, changes), model)}")
    elif flags.mode == "transfer":
        from anf_jax.runs.comparing import run_transfer

        root = Path(flags.workdir or "runs").expanduser()
        output = Path(flags.output or root / "report").expanduser()
        table = run_transfer(root, changes, output)
        log.info(f"{table.text()}\nThe table is in {output / 'transfer'}.md, .csv and .tex")
    elif flags.mode == "predict":
        log.info(f"Wrote {_predict(flags, changes)}")
    elif flags.mode == "export":
        settings, workdir = _job(flags, changes)
        file = anf_jax.export(workdir, flags.output, checkpoint=settings.eval.checkpoint[0])
        log.info(f"Wrote {file}")
    else:
        settings, workdir = _job(flags, changes)
        if flags.mode == "train":
            anf_jax.train(settings, workdir)
        else:
            anf_jax.evaluate_run(settings, workdir, model)
        if settings.note:
            log.info(settings.note)


def _predict(flags: argparse.Namespace, changes: Fields) -> object:
    if not flags.input or changes.keys() - {"eval.checkpoint", "eval.defense"}:
        raise InputError(
            "Give predict an --input, and no config field but eval.checkpoint and eval.defense."
        )
    model = flags.model
    if ".py" not in model:
        chosen = {name.removeprefix("eval."): value for name, value in changes.items()}
        model = anf_jax.load(model or _job(flags, changes)[1], **chosen)
    output = flags.output or "predictions.csv"
    return anf_jax.predict(model, flags.input, output, workdir=flags.workdir)


def _run_table(flags: argparse.Namespace, changes: Fields) -> None:
    from anf_jax.experiments.job import Budget, TableJob
    from anf_jax.runs.workdir import local_path

    if flags.mode == "table":
        if not flags.table:
            raise InputError(f"Name the table with --table: {', '.join(shipped_tables())}.")
        require_known("table", flags.table, shipped_tables())
        spec, root = shipped_tables()[flags.table], local_path(flags.workdir or "runs/tables")
    elif flags.config:
        spec = sweep_table(flags.config, changes, flags.vary)
        root = local_path(flags.workdir or f"runs/{run_name(flags.config)}_sweep")
    else:
        raise InputError("A sweep needs a --config, and fields to --vary.")
    seeds = listed(flags.seeds)
    if not all(map(str.isdecimal, seeds)) or not all("=" in pair for pair in flags.data):
        raise InputError("Write these flags like --seeds=0,1,2 and --data=cifar10=/path/to/it.")
    places = dict(pair.split("=", 1) for pair in flags.data)
    numbers = sorted(set(map(int, seeds)))
    budget = Budget(numbers, changes, places, flags.fast, not flags.plan, listed(flags.rows))
    job = TableJob(spec, root, budget)
    print(job.plan().text(), flush=True)
    if not flags.plan:
        job.run(flags.job)
    if flags.job is None:
        print(f"\n{job.write().text()}\nThe table is in {root / spec.name}.md, .csv and .tex")
        if flags.mode == "sweep" and not flags.plan:
            print(f"The report is {anf_jax.report(root / 'models', root / 'report')}")


class Terminated(BaseException):
    """SIGTERM, as an exception, so that open files are closed in good order."""


def _terminate(*_: object) -> None:
    raise Terminated


def main(argv: Sequence[str] | None = None) -> int:
    handler = signal.signal(signal.SIGTERM, _terminate)
    try:
        flags, changes = parse_flags(argv)
        _start(flags)
        _run(flags, changes)
    except (InputError, OSError) as error:
        full = getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT)
        cure = ". Free some disk space; the same command then resumes." if full else ""
        print(f"Error: {error}{cure}", file=sys.stderr)
        return 2
    except (KeyboardInterrupt, Terminated) as stop:
        print("Stopped. The same command resumes.", file=sys.stderr)
        return 143 if isinstance(stop, Terminated) else 130
    finally:
        signal.signal(signal.SIGTERM, handler)
    return 0


if __name__ == "__main__":
    sys.exit(main())
