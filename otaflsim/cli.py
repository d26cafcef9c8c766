"""The command line. Each command imports what it needs, so that help and refusals are quick."""

import io
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import otaflsim
from otaflsim.core.errors import InputError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_INTERRUPTED = 130  # the status that typer gives to Ctrl-C
_RESUME = "run the same command again, which keeps finished work"

ConfigFile = Annotated[Path | None, Argument(metavar="[FILE]", help="A TOML config.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a key; repeatable.")
]
Gradients = Annotated[
    bool, Option("--gradients", help="Send the config's real first-round updates.")
]
Limits = Annotated[str | None, Option(metavar="LOW:HIGH", help="That axis's limits, as shown.")]
Workers = Annotated[int, Option(metavar="N", help="Processes on this machine.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(otaflsim.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Federated learning over simulated radio waveforms.

    Exit status: 0 done, 1 failed or diverged, 2 bad input, 130 interrupted.
    """


def _config(file: Path | None, assignments: list[str] | None, if_sweep: str) -> "otaflsim.Config":
    from otaflsim.experiments import overrides, tables
    from otaflsim.experiments.config import parse_run
    from otaflsim.experiments.store.configs import read_config

    flat = overrides.assign(read_config(file), tables.parse_assignments(assignments))
    return parse_run(flat, if_sweep)


def _describe(config: "otaflsim.Config") -> str:
    algorithm, model = (part.to_table()["name"] for part in (config.algorithm, config.model))
    scheme = config.link.to_table()["scheme"]
    costs = config.stop_at.to_table() if config.stop_at else {}
    end = " or ".join([*(f"{c} {limit:g}" for c, limit in costs.items()), f"round {config.rounds}"])
    return f"{algorithm} with the model {model}, over the {scheme} link, to {end}"


@app.command()
def run(
    file: ConfigFile = None,
    assignments: Assignments = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run folder. Default: one below runs/.")
    ] = None,
) -> None:
    """Train one experiment. The same command again resumes it."""
    if out and out.is_dir():
        from otaflsim.experiments.store.folder import Folder

        Folder(out).refuse_wrong()  # first, as its settings may be refused now
    config = _config(file, assignments, "use that command")

    from otaflsim.experiments.experiment import Experiment
    from otaflsim.experiments.running import train_with_bar
    from otaflsim.experiments.store.names import Store
    from otaflsim.learning.evaluation import SUMMARIES

    experiment = Experiment.prepare(config)
    print(f"data: {experiment.federation.describe()}", flush=True)
    print(f"training: {_describe(config)}", flush=True)
    if out is None:
        runs = Store(Path("runs"), is_ours=False)
        [out] = runs.folders([runs.claim(experiment.identity, config, experiment)])
    result = train_with_bar(experiment, out, shown=True)
    if result.assumed:
        print(f"assumed: {result.assumed}")
    if result.message:
        print(result.message, file=sys.stderr)
    if len(result.metrics):
        last = result.metrics.iloc[-1]
        headline, digits = (
            config.objective.headline,
            ".3f" if config.objective.has_classes else ".4g",
        )
        summaries = {headline + end for end in SUMMARIES}
        shown = (name for name in last.dropna().index if headline in name and name not in summaries)
        scores = (f"{name} {last[name]:{digits}}" for name in shown)
        print(f"round {last['round']:.0f}: {', '.join(scores)}")
    print(f"results in {out}")
    raise typer.Exit(result.status != "done")


@app.command()
def sweep(
    file: Annotated[Path, Argument(metavar="FILE", help="A TOML config with [sweep] or [tune].")],
    out: Annotated[Path, Option(metavar="DIR", help="The sweep folder.")],
    assignments: Assignments = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check and list the points.")] = False,
    workers: Workers = 1,
    scheduler: Scheduler = None,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Run the I-th of N shares, counted from 0.")
    ] = None,
) -> None:
    """Run every point of a sweep, reusing finished work."""
    from otaflsim.experiments import tables
    from otaflsim.experiments.store.configs import read_config
    from otaflsim.experiments.sweeps.axes import apply_assignments

    flat = apply_assignments(read_config(file), tables.parse_assignments(assignments))
    part = None if shard is None else _parse_shard(shard)

    from otaflsim.experiments.sweeps.sweeping import Sweep

    whole = Sweep(flat, out)
    if dry_run:
        whole.check_placement(workers, scheduler, part)
        jobs = whole.share(part)
        for job in jobs:
            print(f"{job.status():9}{job.point}")
        print(f"{len(jobs)} valid points, {sum(job.rounds for job in jobs):,} rounds in all")
        return
    whole.run(workers=workers, scheduler=scheduler, shard=part, progress=True)
    print(f"results in {out / 'results.csv'}")
    raise typer.Exit(whole.has_failures(part))


def _parse_shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal()):
        raise InputError(f"--shard {text}: expected I/N, as in 0/4")
    return int(index), int(count)


@app.command()
def validate(
    file: ConfigFile = None,
    assignments: Assignments = None,
    out: Annotated[Path, Option(metavar="DIR", help="For the table and figures.")] = Path(
        "runs/validation"
    ),
    gradients: Gradients = False,
) -> None:
    """Check the configured link against its closed forms. Exits 1 unless all checks pass."""
    remedy = "validate checks one link, so give it a config without the table, or --set alone"
    config = _config(file, assignments, remedy)

    from otaflsim.validation.recording import validate_config

    report = validate_config(config, out, gradients=gradients)
    print(report)
    print(f"table and figures in {out}, and together in its report.html")
    raise typer.Exit(not report.passed)


@app.command()
def export(
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the recordings.")],
    file: ConfigFile = None,
    assignments: Assignments = None,
    gradients: Gradients = False,
    sounding: Annotated[
        bool, Option("--sounding", help="Add a frame in which the clients take turns.")
    ] = False,
) -> None:
    """Write one round as SigMF recordings: each client's, and the server's."""
    config = _config(file, assignments, "export writes one round, so give it a config without it")

    from otaflsim.experiments.recordings import export as exports

    framed = exports.export(config, out, gradients=gradients, sounding=sounding)
    print(f"assumed: {config.link.stated_assumptions(framed.simulated.snr_db)}")
    rate = f"{framed.signals.sample_rate / 1e6:g} MHz"
    print(f"{len(framed.clients)} clients at {rate}, NMSE {framed.simulated.nmse:.4g}, in {out}")


@app.command()
def decode(
    folder: Annotated[Path, Argument(metavar="DIR", help="What `export` wrote.")],
    recording: Annotated[Path, Argument(metavar="RECORDING", help="A .sigmf-meta or .cfile.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="A .npy for the estimate.")] = None,
    rate: Annotated[
        float | None, Option(metavar="HZ", help="The sample rate, if the recording states none.")
    ] = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Decode the sounding alone, to a .npz of taps.")
    ] = None,
) -> None:
    """Find an exported round in a recording, and decode it."""
    if out and trace:
        raise InputError("--out: --trace decodes the sounding, and not the round; give one of them")
    if out and out.suffix != ".npy":
        raise InputError(f"--out {out}: the estimate is a numpy array; end the name in .npy")
    if trace and trace.suffix != ".npz":
        raise InputError(f"--trace {trace}: the taps are numpy arrays; end the name in .npz")

    from otaflsim.core.files import write_array
    from otaflsim.experiments.recordings import decode as decoding
    from otaflsim.experiments.recordings.record import Record, refuse_to_replace
    from otaflsim.experiments.recordings.survey import TRACE_KEYS, Survey

    refuse_to_replace(folder, out or trace)
    if trace:
        survey = Survey.of(folder, recording, rate)
        print(survey)
        taps, missed = survey.write_trace(trace)
        print(
            f"{taps} taps in {trace}, which miss at most {100 * missed:.2g}% of a client's channel"
        )
        print(
            f'to precode for them, set in [link.channel]: path = "{trace.as_posix()}", {TRACE_KEYS}'
        )
        return
    unmeasured = None
    if Record.read(folder).has_sounding:
        try:
            print(Survey.of(folder, recording, rate))
        except InputError as error:  # the round may be whole all the same
            unmeasured = error
    found = decoding.decode(folder, recording, rate)
    offsets = f"carrier offset {found.offset_hz:z.1f} Hz, clock offset {found.clock_ppm:z.1f} ppm"
    print(f"the clients' sum: frame at sample {found.start:.2f}, {offsets}")
    print(f"NMSE {found.nmse:.4g} (as simulated: {found.simulated_nmse:.4g})")
    if unmeasured:
        print(f"the clients' own offsets are not measured: {unmeasured}")
    if found.approximate:
        print(f"this result is approximate: {found.approximate}")
    if out:
        write_array(out, found.estimate)
        print(f"wrote {out}")


@app.command()
def plot(
    sources: Annotated[
        list[Path], Argument(metavar="DIR...", help="Sweep or run folders, or CSV files.")
    ],
    x: Annotated[str | None, Option(metavar="KEY", help="round, a cost, or a swept key.")] = None,
    y: Annotated[
        str | None, Option(metavar="KEY", help="A metric; or a swept key, for a heat map.")
    ] = None,
    value: Annotated[str | None, Option(metavar="METRIC", help="Default: the test score.")] = None,
    by: Annotated[list[str] | None, Option(metavar="KEY", help="A series per value.")] = None,
    where: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Choose runs.")] = None,
    target: Annotated[float | None, Option(help="Show the cost of reaching this level.")] = None,
    at: Annotated[
        str | None, Option(metavar="COST=VALUE", help="Show the metric at this cost.")
    ] = None,
    better: Annotated[str | None, Option(help="higher or lower, for your own metric.")] = None,
    kind: Annotated[str | None, Option(help="curves, heatmap or bars.")] = None,
    log: Annotated[str | None, Option(help="Logarithmic axes: x, y, xy or none.")] = None,
    width: Annotated[str | None, Option(help="column or page. Default: as needed.")] = None,
    versus: Annotated[
        list[str] | None, Option(metavar="NAME", help="Subtract this series, seed by seed.")
    ] = None,
    row: Annotated[str | None, Option(metavar="KEY", help="A row of panels per value.")] = None,
    column: Annotated[str | None, Option(metavar="KEY", help="A column per value.")] = None,
    band: Annotated[str | None, Option(help="ci, se, sd or none.")] = None,
    unit: Annotated[str | None, Option(help="The metric's: percent, db, si or plain.")] = None,
    xunit: Annotated[str | None, Option(help="The same, for --x.")] = None,
    xlabel: Annotated[str | None, Option(help="The horizontal axis's label.")] = None,
    ylabel: Annotated[str | None, Option(help="The vertical axis's label.")] = None,
    clabel: Annotated[str | None, Option(help="The colour bar's label.")] = None,
    xlim: Limits = None,
    ylim: Limits = None,
    clim: Limits = None,
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Rename a series; repeatable.")
    ] = None,
    order: Annotated[
        list[str] | None, Option(metavar="NAME", help="Put this series first; repeatable.")
    ] = None,
    out: Annotated[
        Path, Option(metavar="FILE", help="A .pdf, .eps, .png, .svg, .tex or .md file.")
    ] = Path("figure.pdf"),
) -> None:
    """Draw or tabulate results, without training."""
    from otaflsim import figures

    figures.plot(
        sources,
        x=x,
        y=y,
        value=value,
        by=by or (),
        where=where or (),
        target=target,
        at=at,
        better=better,
        kind=kind,
        log=log,
        width=width,
        versus=versus or (),
        row=row,
        column=column,
        band=band,
        unit=unit,
        xunit=xunit,
        xlabel=xlabel,
        ylabel=ylabel,
        clabel=clabel,
        xlim=xlim,
        ylim=ylim,
        clim=clim,
        rename=rename or (),
        order=order or (),
        out=out,
    )
    print(f"wrote {out}")


@app.command()
def inspect(
    folder: Annotated[Path, Argument(metavar="RUN", help="A run folder, or a point of a sweep.")],
    round: Annotated[int, Option(metavar="T", help="The round, counted from 1.")],
    out: Annotated[Path, Option(metavar="FILE", help="A .pdf, .eps, .png or .svg file.")] = Path(
        "round.pdf"
    ),
    plug_ins: Annotated[
        bool, Option("--plug-ins", help="Import the Python files that the run names.")
    ] = False,
    data: Annotated[
        Path | None, Option(metavar="PATH", help="The run's data, if it has moved.")
    ] = None,
) -> None:
    """Replay a run to one of its rounds, and draw what happened on the air."""
    from otaflsim.experiments.inspection import inspect_round

    print(inspect_round(folder, round, out, plug_ins=plug_ins, data=data))
    print(f"wrote {out}")


@app.command()
def reproduce(
    name: Annotated[str, Argument(help="A recipe that `list` shows, or a paper: zhu2020.")],
    quick: Annotated[bool, Option("--quick", help="A small offline trial.")] = False,
    out: Annotated[Path, Option(metavar="DIR", help="For figures and runs.")] = Path("runs/papers"),
    data: Annotated[
        list[str] | None, Option(metavar="[NAME=]PATH", help="Local data, instead of a download.")
    ] = None,
    row: Annotated[list[str] | None, Option(help="Run these rows; * is a wildcard.")] = None,
    column: Annotated[list[str] | None, Option(help="Run these columns.")] = None,
    assignments: Assignments = None,
    workers: Workers = 1,
    scheduler: Scheduler = None,
) -> None:
    """Run a paper's experiment, and write its figure or table."""
    from otaflsim import papers
    from otaflsim.experiments import tables
    from otaflsim.papers.request import Request

    changes = tables.parse_assignments(assignments)
    choice = data or (), row or (), column or ()
    request = Request(out, quick, changes, *choice, workers, scheduler, progress=True)
    is_complete = True
    for recipe in papers.choose(name):
        print(f"{recipe.name}: {recipe.description}", flush=True)
        outcome = recipe.make(request)
        is_complete &= outcome.is_complete
        for path in outcome.files:
            if path.suffix == ".md":
                print(path.read_text(encoding="utf-8"))
            print(f"wrote {path}")
    raise typer.Exit(not is_complete)


@app.command("list")
def list_names() -> None:
    """Show everything that can be chosen by name."""
    from otaflsim.catalogue import catalogue

    for key, choices in catalogue().items():
        print(key)
        width = max(21, *map(len, choices))
        for name, description in choices.items():
            print(f"  {name:{width}} {description}")


@app.command()
def example(
    name: Annotated[str, Argument(help="A study that `list` shows, or a folder of them.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the study's folder goes.")] = Path(),
) -> None:
    """Copy an example study, with the files that it needs. Nothing is overwritten."""
    from otaflsim.examples import copy_example

    for path, is_new in copy_example(name, out).items():
        print(f"wrote {path}" if is_new else f"{path} is already there")


@app.command("data")
def download_data(name: Annotated[str, Argument(help="A data set that `list` shows.")]) -> None:
    """Download a data set ahead of time, and show where it is."""
    from otaflsim.data import download

    print(download(name))


def main() -> None:
    """Run the command line, with errors and warnings as single lines."""
    # Huge pages spare a large model's temporaries their page faults. torch reads this as it loads.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows, a pipe has a legacy code page, which lacks the Greek letters of our output.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="otaflsim")
    except InputError as error:
        _stop(str(error), 2)
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}" if error.filename else error
        _stop(f"{problem}; mend that and {_RESUME}", 1)
    except (MemoryError, RuntimeError) as error:
        # torch's allocators raise a RuntimeError, which only its text tells from the others.
        if isinstance(error, RuntimeError) and not re.search(
            "(allocate|out of) memory", str(error)
        ):
            raise
        _stop("out of memory; lower chunk_size or threads, or the sizes in the config", 1)
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:
            print(f"interrupted; to go on, {_RESUME}", file=sys.stderr)
        raise


def _stop(message: str, status: int) -> None:
    print(f"error: {' '.join(message.splitlines())}", file=sys.stderr)
    sys.exit(status)
