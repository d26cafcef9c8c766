"""The README and the manual, followed page by page in a scratch copy of the study folders.

| Block | What is done with it |
|---|---|
| python | Executed, in one namespace for each page. One that begins ``# name.py`` is saved. |
| toml | Validated. One that begins ``# name.toml`` is added to that file, for later blocks. |
| sh | `otaflsim` and `cp` are run, and the targets of `make` and `python` must exist. |

Training is cut to one round and one seed, mnist5k to 250 digits on ten clients, and `validate`
draws no figures. Some commands stop once their flags and configs are validated: `reproduce`, whose
recipes have their own tests, and those whose data is a download or a file of the reader's.
`otaflsim data`, and commands with shell variables, are only parsed. Nothing may connect anywhere.
TensorBoard is no dependency, so `Board` stands in for its writer.
"""

import contextlib
import gzip
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import typer
from markdown_it import MarkdownIt

import otaflsim
from otaflsim import data
from otaflsim.cli import app
from otaflsim.data.downloads import mnist5k_file
from otaflsim.experiments import tables
from otaflsim.experiments.sweeps.points import expand
from otaflsim.papers.request import Request

ROOT = Path(__file__).parents[2]
LANGUAGES = {"python", "toml", "sh", "text", "math"}
SHRINK = {
    "run": ["--set=rounds=1"],
    "sweep": ["--set=rounds=1", "--set=sweep.seed=[0]", "--workers=1"],
}


def blocks_of(page):
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    return [token for token in tokens if token.type == "fence"]


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if blocks_of(page)]


class StoppedEarly(BaseException):
    """Not an Exception, which a sweep would record as a failed point."""


def stop(*_, **__):
    raise StoppedEarly


class Board(contextlib.AbstractContextManager):
    def __init__(self, log_dir):
        self.scalars = {}

    def add_scalar(self, tag, scalar_value, global_step):
        assert isinstance(tag, str) and isinstance(global_step, int)
        self.scalars.setdefault(tag, {})[global_step] = float(scalar_value)

    def __exit__(self, *error):
        pass


class Reader:
    """Someone who does what a page says, in the working directory."""

    def __init__(self, cli):
        self.cli, self.names = cli, {}

    def follow(self, page):
        for block in blocks_of(page):
            try:
                assert block.info in LANGUAGES, f"mark the block as one of {sorted(LANGUAGES)}"
                if block.info not in ("text", "math"):
                    getattr(self, block.info)(block.content)
            except Exception as error:
                error.add_note(f"in the block at {page.name}:{block.map[0] + 1}")
                raise

    def python(self, code):
        if named := re.match(r"# (\S+\.py)\n", code):
            Path(named[1]).write_text(code, encoding="utf-8")
            return
        with torch.random.fork_rng(devices=[]):
            exec(code, self.names)

    def toml(self, text):
        if named := re.match(r"# (\S+\.toml)(, continued)?", text):
            path = Path(named[1])
            text = path.read_text(encoding="utf-8") + text if named[2] else text
        else:
            path = Path("snippet.toml")
        path.write_text(text, encoding="utf-8")
        assert expand(tables.read(path))

    def sh(self, script):
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)
        for line in script.replace("\\\n", " ").splitlines():
            match shlex.split(line, comments=True):
                case ["otaflsim", command, *arguments] if command == "data" or "$" in line:
                    commands = typer.main.get_command(app).commands
                    commands[command].make_context(command, arguments)
                case ["otaflsim", command, *arguments]:
                    with contextlib.suppress(StoppedEarly):
                        self.otaflsim(command, arguments)
                case ["cp", source, target]:
                    shutil.copy(source, target)
                case ["make", target, *_]:
                    assert f"\n{target}:" in (ROOT / "Makefile").read_text(encoding="utf-8")
                case ["python", script, *_] if script.endswith(".py"):
                    assert Path(script).exists() or (ROOT / script).exists()

    def otaflsim(self, command, arguments):
        status, out, error = self.cli(command, *arguments, *SHRINK.get(command, []))
        assert status == 0, f"otaflsim {command} {shlex.join(arguments)}\n{out}{error}"
        if "--out" in arguments and "--dry-run" not in arguments:
            assert Path(arguments[arguments.index("--out") + 1]).exists()


@pytest.fixture(scope="module")
def few_digits(tmp_path_factory):
    path = tmp_path_factory.mktemp("digits") / "digits.csv"
    path.write_bytes(b"\n".join(gzip.decompress(mnist5k_file().read_bytes()).splitlines()[::20]))
    return path


@pytest.fixture
def reader(cli, few_digits, monkeypatch, rough):
    load, run, sweep = data.load, otaflsim.run, otaflsim.sweep

    def load_if_at_hand(config, key, **keywords):
        if config.name == "mnist5k":
            return load(config.model_copy(update={"clients": 10}), key, **keywords)
        is_at_hand = config.path.exists() if config.path else config.loader is not None
        return load(config, key, **keywords) if is_at_hand else stop()

    def run_one_round(config=None, *arguments, **keywords):
        return run(tables.read(config) | {"rounds": 1}, *arguments, **keywords)

    def sweep_one_seed(config, *arguments, **keywords):
        flat = tables.read(config)
        is_study = "sweep.seed" in flat
        small = {"rounds": 1, "sweep.seed": [0]} if is_study else {}
        return sweep(flat | small, *arguments, **keywords | {"workers": 1})

    monkeypatch.setattr(data, "load", load_if_at_hand)
    monkeypatch.setattr(data, "has_validation_set", lambda *_, **__: False)  # it would download
    monkeypatch.setattr(otaflsim, "sweep", sweep_one_seed, raising=False)
    monkeypatch.setattr(otaflsim, "run", run_one_round, raising=False)
    monkeypatch.setattr("otaflsim.data.readers.mnist5k_file", lambda: few_digits)
    monkeypatch.setattr(Request, "sweep", lambda _, name, flat, **__: stop(expand(flat)))
    monkeypatch.setattr("otaflsim.papers.bound_study.run_study", stop)
    monkeypatch.setattr("otaflsim.figures.validation.draw_all", lambda *_: [])
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a snippet went online"))
    monkeypatch.setitem(
        sys.modules, "torch.utils.tensorboard", SimpleNamespace(SummaryWriter=Board)
    )
    for folder in ("channels", "waveforms", "learning", "figures"):
        shutil.copytree(ROOT / folder, folder)
    Path("my.toml").write_text("rounds = 50\n", encoding="utf-8")
    return Reader(cli)


# One round reaches none of the costs that the pages name, and moves no schedule.
@pytest.mark.filterwarnings("ignore:.*stop_at.* ran out", "ignore:--at .*no run gets")
@pytest.mark.filterwarnings("ignore:.*algorithm.schedule.* it never changes")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_can_be_followed(reader, page, tiny):
    if "runs/sweep" in page.read_text(encoding="utf-8"):
        axes = {"link.channel.mu_h": [1, 2], "link.channel.sigma_h": [0, 1], "link.sigma_g": [0, 1]}
        config = tiny(link__channel="nakagami", algorithm__beta=0.3, rounds=4, sweep=axes)
        otaflsim.sweep(config, "runs/sweep")
    reader.follow(page)


def test_the_trackers_snippet_logs_every_metric(reader):
    [block] = (block for block in blocks_of(ROOT / "docs/running.md") if "board" in block.content)
    reader.python(block.content)
    logged = pd.DataFrame(reader.names["board"].scalars).drop(columns="train_seconds")
    metrics = otaflsim.run({"model": "mlp"}).metrics.drop(columns="train_seconds")
    pd.testing.assert_frame_equal(logged, metrics, check_like=True, check_dtype=False)


@pytest.mark.parametrize(
    ("language", "snippet", "cause"),
    [
        ("python", "import otaflsim\notaflsim.make_link({'snr': 1})", "snr"),
        ("toml", "[link]\nshceme = 'obda'", "shceme"),
        ("sh", "otaflsim run --set rouns=3", "rouns"),
        ("sh", "otaflsim run --set data.name=emnist --set data.clinets=3", "clinets"),
        ("sh", "otaflsim reproduce metavers-table1 --row Nobody", "matches nothing"),
        ("sh", 'otaflsim sweep my.toml --out runs --share "$TASK"', "--share"),
        ("sh", "make everything", "everything"),
        ("", "otaflsim list", "mark the block"),
    ],
)
def test_a_wrong_snippet_is_caught(reader, language, snippet, cause):
    page = Path("wrong.md")
    page.write_text(f"```{language}\n{snippet}\n```\n", encoding="utf-8")
    with pytest.raises(Exception, match=cause):
        reader.follow(page)
