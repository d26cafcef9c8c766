import io
import re
import sys

import numpy as np
import pandas as pd
import pytest
import tomli_w
import torch

SLIPS = """
import numpy as np
from otaflsim.links import Plan, Scheme
class NoBase: pass
class Pair(Scheme):
    def plan(self, csi): return 1, 1
class Silent(Scheme):
    def plan(self, csi): pass
class Text(Scheme):
    def plan(self, csi): return Plan(1, None)
class Init(Pair):
    def __init__(self, floor=0.5): self.floor = floor
"""


@pytest.fixture
def file(tiny, tmp_path):
    (tmp_path / "c.toml").write_text(tomli_w.dumps(tiny()))
    return "c.toml"


@pytest.mark.parametrize(
    ("assignment", "cause"),
    [
        ("link.sigma_gg=1", "link.sigma_gg: .*analog.*'sigma_g'"),
        ("link.sigma_g=-1", "link.sigma_g: .*greater.* 0"),
        ("link.sigma_g=nan", "link.sigma_g: .*finite"),
        ("data.clients=5000", "data.clients"),
        ("data.path=absent.npz", "absent.npz"),
        ("data.path=damaged.npz", "damaged.npz"),
        (f"device=cuda:{torch.cuda.device_count()}", "device: cuda"),
        ("clients_per_round=7", "only 6 clients"),
        ("patience=3", "needs validation data"),
        ("sweep.seed=[0]", "otaflsim sweep"),
        ("rounds", "KEY=VALUE"),
        ('link.channel={name="trace", path="no.npz"}', "no.npz"),
        ("model.hidden=64", "should be a list"),
        ("snr_db=10", "snr_db: .*'link.snr_db'"),
        ("clients=10", "clients: .*'data.clients'"),
        ("link.channel=AWGN", "use 'constant'"),
        ("link.scheme=zf", "link.scheme: .*file.py:Class"),
        ("link.scheme=mine.py", "as in mine.py:Class"),
        ("link.scheme=mine.py:Zf", " Init, NoBase, Pair, Silent, Text$"),
        ("link.scheme=mine.py:NoBase", "derive it from Scheme"),
        ("link.scheme=mine.py:Init", "__init__.*fields"),
        ("link.scheme=mine.py:Pair", "tuple.*Plan"),
        ("link.scheme=mine.py:Silent", "plan returned nothing"),
        ("link.scheme=mine.py:Text", "combiner.*tensor"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, file, blobs, tmp_path, assignment, cause):
    (tmp_path / "damaged.npz").write_bytes(blobs.read_bytes()[:2000])
    (tmp_path / "mine.py").write_text(SLIPS)
    status, out, error = cli("run", file, "--set", assignment, "--out", "run")
    assert (status, error.count("\n")) == (2, 1)
    assert all(line.startswith(("data: ", "training: ")) for line in out.splitlines())
    assert re.search(cause, error)
    assert not (tmp_path / "run").exists()


def test_a_file_of_the_wrong_kind_gets_the_right_advice(cli, blobs, tmp_path):
    assert f'--set "data.path={blobs}"' in cli("run", blobs)[2]
    (tmp_path / "s.toml").write_text("[sweep]\nseed = [0, 1]")
    assert "without the table" in cli("validate", "s.toml")[2]


def test_a_model_for_images_refuses_vectors(cli, blobs):
    status, _, error = cli(
        "run", f"--set=data.path={blobs}", "--set=data.clients=6", "--set=model=lenet"
    )
    assert status == 2 and "takes images" in error


def test_signals_are_pointed_to_cnn1d(cli, tmp_path):
    np.savez(tmp_path / "iq.npz", x=np.arange(12800).reshape(200, 2, 32), y=np.arange(200) % 2)
    error = cli(
        "run", "--set=data.path=iq.npz", "--set=data.clients=2", "--set=data.partition=iid"
    )[2]
    assert "model.name" in error and "cnn1d" in error


def test_run_says_what_data_it_read_and_what_it_trains(cli, file):
    first, second = cli("run", file, "--set", "rounds=1")[1].splitlines()[:2]
    assert second == "training: fomaml with the model mlp, over the analog link, to round 1"
    assert first == "data: 400 training and 200 test samples of shape [6], 4 classes, 6 clients"


def test_the_same_command_resumes_in_the_same_folder(cli, file, tmp_path):
    assert cli("run", file)[0] == cli("run", file, "--set", "rounds=8")[0] == 0
    (folder,) = (tmp_path / "runs").iterdir()
    assert pd.read_csv(folder / "metrics.csv")["round"].tolist() == [0, 2, 4, 6, 8]


def test_divergence_is_status_1(cli, file):
    status, _, error = cli("run", file, "--set", "algorithm.beta=1e12")
    assert status == 1
    assert "diverged in round" in error


def test_sweep_then_plot(cli, file, tmp_path):
    sweep = "sweep", file, "--out", "s", "--set", "sweep.link.sigma_g=[0.1, 1]"
    assert "2 valid points, 12 rounds" in cli(*sweep, "--dry-run")[1]
    assert "the sweep sets it" in cli(*sweep, "--set", "link.snr_db=3")[2]
    assert "expected I/N" in cli(*sweep, "--shard", "1")[2]
    assert cli(*sweep)[0] == 0
    assert cli("plot", "s", "--x", "link.sigma_g", "--out", "f.pdf")[0] == 0
    assert (tmp_path / "f.pdf").read_bytes().startswith(b"%PDF")


def test_validate_takes_real_gradients(cli, file, tmp_path, monkeypatch):
    monkeypatch.setattr("otaflsim.figures.validation.draw_all", lambda *_: [])
    status, out, _ = cli("validate", file, "--gradients", "--out", "v")
    assert status == 0, out
    (tmp_path / "l.toml").write_text('rounds = 5\n[updates]\npath = "v/updates.npy"')
    assert cli("sweep", "l.toml", "--out", "s")[0] == 0
    assert pd.read_csv(tmp_path / "s" / "results.csv")["channel_uses"].tolist() == [46 + 6 * 16]


def test_list_shows_every_family(cli):
    names = {line.split()[0] for line in cli("list")[1].splitlines()}
    assert {"mnist5k", "lenet", "maml", "umi", "chirp", "obda", "fomaml-fig2"} <= names


def test_a_legacy_code_page_gets_escapes_for_the_letters_that_it_lacks(cli, monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert cli("list")[0] == 0
    assert rb"\u03c3" in pipe.buffer.getvalue()


def test_help_and_a_missing_argument_show_the_usage(cli):
    """Both crash where typer is older than its click."""
    status, out, _ = cli("sweep", "--help")
    assert status == 0 and "Usage: otaflsim sweep" in out
    status, _, error = cli("sweep")
    assert status == 2 and "Missing argument" in error
