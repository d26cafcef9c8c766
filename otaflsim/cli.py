"""Defines the ``otaflsim`` command line.

Each command imports its own modules, so that help and input errors appear quickly.
"""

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

_INTERRUPTED = 130  # the exit status that typer uses for Ctrl-C
_RESUME = "run the same command again, which keeps finished work"

ConfigFile = Annotated[
    Path | None,
    Argument(
        metavar="[FILE]", help="The TOML config file. Without one, every key has its default."
    ),
]
Assignments = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Set a config key, as in link.snr_db=10. Can be repeated.",
    ),
]
Gradients = Annotated[
    bool,
    Option(
        "--gradients",
        help="Send the updates of the config's first training round, instead of Gaussian ones.",
    ),
]
Limits = Annotated[
    str | None,
    Option(metavar="LOW:HIGH", help="The limits of this axis, in the unit that it shows."),
]
Workers = Annotated[
    int, Option(metavar="N", help="The number of worker processes on this machine.")
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on the Dask scheduler at this address.")
]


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
    """Simulate federated learning over radio waveforms.

    The exit status is 0 on success, 1 if a run failed or diverged, 2 for bad input, and 130 after
    an interruption.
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
        Path | None,
        Option(
            metavar="DIR",
            help="The folder for the results. By default, it is a folder below runs/.",
        ),
    ] = None,
) -> None:
    """Train one experiment.

    To resume an interrupted run, give the same command again.
    """
    if out and out.is_dir():
        from otaflsim.experiments.store.folder import Folder

        # Check this before parsing, which may refuse an old run's settings.
        Folder(out).refuse_wrong()
    config = _config(file, assignments, "run this config with that command")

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
    file: Annotated[
        Path, Argument(metavar="FILE", help="A TOML config file with a [sweep] or [tune] table.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the sweep's results.")],
    assignments: Assignments = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check and list the points, without running them.")
    ] = False,
    workers: Workers = 1,
    scheduler: Scheduler = None,
    shard: Annotated[
        str | None,
        Option(
            metavar="I/N", help="Split the points into N shares, and run share I, counted from 0."
        ),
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
    out: Annotated[
        Path, Option(metavar="DIR", help="The folder for the table and the figures.")
    ] = Path("runs/validation"),
    gradients: Gradients = False,
) -> None:
    """Check the configured link against its closed forms.

    The exit status is 1 unless all checks pass.
    """
    remedy = "validate checks one link, so give it a config without the table, or use only --set"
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
        bool,
        Option(
            "--sounding",
            help="Add a channel sounding frame, in which the clients send pilots in turn.",
        ),
    ] = False,
) -> None:
    """Write one round as SigMF recordings.

    There is one recording of what each client transmits, and one of what the server receives.
    """
    config = _config(
        file, assignments, "export writes one round, so give it a config without the table"
    )

    from otaflsim.experiments.recordings import export as exports

    framed = exports.export(config, out, gradients=gradients, sounding=sounding)
    print(f"assumed: {config.link.stated_assumptions(framed.simulated.snr_db)}")
    rate = f"{framed.signals.sample_rate / 1e6:g} MHz"
    print(f"{len(framed.clients)} clients at {rate}, NMSE {framed.simulated.nmse:.4g}, in {out}")


@app.command()
def decode(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="The folder that `otaflsim export` wrote.")
    ],
    recording: Annotated[
        Path,
        Argument(metavar="RECORDING", help="The received signal, as a .sigmf-meta or .cfile file."),
    ],
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the estimated mean update to this .npy file."),
    ] = None,
    rate: Annotated[
        float | None,
        Option(metavar="HZ", help="The sample rate in Hz, if the recording does not state it."),
    ] = None,
    trace: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Decode only the channel sounding, and write the taps to this new .npz file.",
        ),
    ] = None,
) -> None:
    """Find an exported round in a recording, and decode it."""
    if out and trace:
        raise InputError(
            "--out: --trace decodes only the sounding, so there is no estimate to write; give "
            "only one of the two options"
        )
    if out and out.suffix != ".npy":
        raise InputError(
            f"--out {out}: the estimate is written as a numpy array; end the file name in .npy"
        )
    if trace and trace.suffix != ".npz":
        raise InputError(
            f"--trace {trace}: the taps are written as numpy arrays; end the file name in .npz"
        )

    from otaflsim.core.files import write_array
    from otaflsim.experiments.recordings import decode as decoding
    from otaflsim.experiments.recordings.record import Record, refuse_to_replace
    from otaflsim.experiments.recordings.survey import TRACE_KEYS, Survey

    refuse_to_replace(folder, out or trace)
    if trace:
        if trace.exists():
            raise InputError(
                f"--trace {trace}: this file exists already; choose another name, or delete the "
                "file if you no longer need it"
            )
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
        except InputError as error:  # the round itself may still be decodable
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
    x: Annotated[
        str | None,
        Option(
            metavar="KEY",
            help="The horizontal axis: round, a cost such as airtime_seconds, or a swept key.",
        ),
    ] = None,
    y: Annotated[
        str | None,
        Option(
            metavar="KEY",
            help="The metric on the vertical axis. A swept key here gives a heat map.",
        ),
    ] = None,
    value: Annotated[
        str | None,
        Option(metavar="METRIC", help="The metric to show. By default, it is the test score."),
    ] = None,
    by: Annotated[
        list[str] | None, Option(metavar="KEY", help="Draw one series for each value of this key.")
    ] = None,
    where: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Keep only the runs in which the key has this value."),
    ] = None,
    target: Annotated[
        float | None, Option(help="Show the cost at which the metric reaches this level.")
    ] = None,
    at: Annotated[
        str | None, Option(metavar="COST=VALUE", help="Show the metric at this cost.")
    ] = None,
    better: Annotated[
        str | None, Option(help="Whether your own metric is better when higher or lower.")
    ] = None,
    kind: Annotated[str | None, Option(help="The kind of figure: curves, heatmap or bars.")] = None,
    log: Annotated[
        str | None, Option(help="The axes that are logarithmic: x, y, xy or none.")
    ] = None,
    width: Annotated[
        str | None,
        Option(help="The figure's width: column or page. By default, it is chosen to fit."),
    ] = None,
    versus: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Show the differences from this series, paired by seed."),
    ] = None,
    row: Annotated[
        str | None, Option(metavar="KEY", help="Draw one row of panels for each value of this key.")
    ] = None,
    column: Annotated[
        str | None,
        Option(metavar="KEY", help="Draw one column of panels for each value of this key."),
    ] = None,
    band: Annotated[
        str | None,
        Option(
            help=(
                "The uncertainty over seeds: ci (confidence interval), se (standard error), sd "
                "(standard deviation) or none."
            )
        ),
    ] = None,
    unit: Annotated[
        str | None, Option(help="The unit of the metric: percent, db, si or plain.")
    ] = None,
    xunit: Annotated[
        str | None, Option(help="The unit of --x, with the same choices as --unit.")
    ] = None,
    xlabel: Annotated[str | None, Option(help="The horizontal axis's label.")] = None,
    ylabel: Annotated[str | None, Option(help="The vertical axis's label.")] = None,
    clabel: Annotated[str | None, Option(help="The colour bar's label.")] = None,
    xlim: Limits = None,
    ylim: Limits = None,
    clim: Limits = None,
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Rename a series. Can be repeated.")
    ] = None,
    order: Annotated[
        list[str] | None, Option(metavar="NAME", help="Put this series first. Can be repeated.")
    ] = None,
    out: Annotated[
        Path,
        Option(
            metavar="FILE",
            help="The file to write: a figure (.pdf, .eps, .png or .svg) or a table (.tex or .md).",
        ),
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
    folder: Annotated[
        Path, Argument(metavar="RUN", help="A run folder, or the folder of one point of a sweep.")
    ],
    round: Annotated[int, Option(metavar="T", help="The round to inspect, counted from 1.")],
    out: Annotated[
        Path, Option(metavar="FILE", help="The figure to write: a .pdf, .eps, .png or .svg file.")
    ] = Path("round.pdf"),
    plug_ins: Annotated[
        bool,
        Option(
            "--plug-ins",
            help=(
                "Import the Python files that the run's config names. Use it only for a folder "
                "that you trust."
            ),
        ),
    ] = False,
    data: Annotated[
        Path | None,
        Option(metavar="PATH", help="The present path of the run's data, if it has moved."),
    ] = None,
) -> None:
    """Replay a run to one of its rounds, and draw what happened on the air."""
    from otaflsim.experiments.inspection import inspect_round

    print(inspect_round(folder, round, out, plug_ins=plug_ins, data=data))
    print(f"wrote {out}")


@app.command()
def reproduce(
    name: Annotated[
        str, Argument(help="A recipe that `otaflsim list` shows, or a paper such as zhu2020.")
    ],
    quick: Annotated[
        bool, Option("--quick", help="Run a small version that needs no download.")
    ] = False,
    out: Annotated[
        Path, Option(metavar="DIR", help="The folder for the figures and the runs.")
    ] = Path("runs/papers"),
    data: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]PATH", help="Read the data from this path, instead of downloading it."
        ),
    ] = None,
    row: Annotated[
        list[str] | None, Option(help="Run only these rows of the table. * is a wildcard.")
    ] = None,
    column: Annotated[list[str] | None, Option(help="Run only these columns of the table.")] = None,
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
    name: Annotated[
        str, Argument(help="An example study that `otaflsim list` shows, or a folder of them.")
    ],
    out: Annotated[
        Path, Option(metavar="DIR", help="The folder into which the study's folder is copied.")
    ] = Path(),
) -> None:
    """Copy an example study, with the files that it needs.

    No existing file is overwritten.
    """
    from otaflsim.examples import copy_example

    for path, is_new in copy_example(name, out).items():
        print(f"wrote {path}" if is_new else f"{path} is already there")


@app.command("data")
def download_data(
    name: Annotated[str, Argument(help="A data set that `otaflsim list` shows.")],
) -> None:
    """Download a data set ahead of time, and show where it is."""
    from otaflsim.data import download

    print(download(name))


def main() -> None:
    """Run the command line, and print each error and warning as a single line."""
    # Huge pages reduce the page faults of a large model's temporary tensors. torch reads this
    # variable when it is imported.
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
        _stop(f"{problem}; correct that and {_RESUME}", 1)
    except (MemoryError, RuntimeError) as error:
        # torch reports a lack of memory as a RuntimeError, which only its text identifies.
        if isinstance(error, RuntimeError) and not re.search(
            "(allocate|out of) memory", str(error)
        ):
            raise
        _stop(
            "this process ran out of memory; lower chunk_size or threads, or use a smaller model "
            "or batch, or fewer clients",
            1,
        )
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:
            print(f"interrupted; to go on, {_RESUME}", file=sys.stderr)
        raise


def _stop(message: str, status: int) -> None:
    print(f"error: {' '.join(message.splitlines())}", file=sys.stderr)
    sys.exit(status)
