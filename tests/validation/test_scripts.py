"""The editable scripts, at their smallest."""

import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest

import otaflsim

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(tmp_path, monkeypatch):
    def script(name, *options):
        monkeypatch.setattr(sys, "argv", [name, "--quick", "--out", str(tmp_path), *options])
        runpy.run_path(str(ROOT / name), run_name="__main__")

    return script


def test_validate_link(run, tmp_path, monkeypatch):
    monkeypatch.setattr("otaflsim.figures.validation.draw_all", lambda *_: [])
    with pytest.raises(SystemExit) as stopped:
        run("waveforms/validate_link.py")
    assert stopped.value.code == 0
    assert pd.read_csv(tmp_path / "checks.csv")["passed"].count() > 20


def test_single_carrier_signs_have_lower_peaks_than_ofdm(run, tmp_path):
    run("waveforms/compare_papr.py")
    at_7_db = pd.read_csv(tmp_path / "papr.csv").iloc[40]
    assert at_7_db["rrc"] < 0.1 < 0.8 < at_7_db["ofdm"]


def test_leakage_meets_its_closed_form(run, tmp_path):
    run("waveforms/cfo_leakage.py")
    table = pd.read_csv(tmp_path / "cfo_leakage.csv")
    assert ((table["simulated"] - table["predicted"]).abs() < 4 * table["standard_error"]).all()


def test_the_custom_channel_carries_updates(run, capsys):
    run("channels/custom_channel.py")
    # Rayleigh gains of mean 1 leave (4/π − 1)/N on unit-power updates.
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(0.2732 / 50, rel=0.25)


@pytest.mark.filterwarnings("ignore:link.(impairments.cfo|transmitter.rapp)")
@pytest.mark.usefixtures("rough")
def test_the_way_from_the_textbook_to_nr_costs_airtime(run, tmp_path):
    run("waveforms/textbook_to_nr.py")
    rows = pd.read_csv(tmp_path / "textbook-to-nr.csv").set_index("label")
    assert len(rows) == 12 and rows.notna().all(axis=None)
    assert rows["airtime"].iloc[3:6].diff().min() > 0
    assert (tmp_path / "textbook-to-nr.pdf").exists()


def test_the_descent_study_starts_each_rate_from_the_same_loss(run, tmp_path):
    run("learning/metavers_descent.py")
    table = pd.read_csv(tmp_path / "metavers-descent.csv").set_index("rate")
    assert table["first"].nunique() == 1
    fall = table["first"] - table["last"]
    assert fall[0.01] / fall[0.001] == pytest.approx(10, rel=0.3)  # small steps act linearly


def test_the_overview_draws_a_run_and_refuses_one_without_waveforms(tiny, tmp_path):
    draw = runpy.run_path(str(ROOT / "waveforms" / "overview.py"))["draw"]
    otaflsim.run(tiny(), tmp_path / "air")
    draw(tmp_path / "air", tmp_path / "overview.svg")
    assert "Received from all 6" in (tmp_path / "overview.svg").read_text(encoding="utf-8")
    otaflsim.run(tiny(link__scheme="ideal"), tmp_path / "ideal")
    with pytest.raises(otaflsim.InputError, match="over the air"):
        draw(tmp_path / "ideal", tmp_path / "overview.svg")


def test_the_schemes_are_compared_at_one_budget(run, tmp_path):
    run("channels/every_scheme.py")
    table = pd.read_csv(tmp_path / "every-scheme.csv")
    assert table["uses"].between(0.8, 1).all() and table["energy"].between(0.98, 1.02).all()
    errors = table.set_index(["scheme", "radio"])["error_db"]
    assert errors["digital, eden", "Exact channels"] < errors["digital, eden", "Pilots at −10 dB"]


def test_the_demodulation_study_adapts_as_its_runs_do(run, tmp_path):
    run("learning/demodulation.py", "--seeds", "0", "1", "--snr-db", "-30", "10")
    table = pd.read_csv(tmp_path / "demodulation-runs.csv")
    assert table.groupby(["seed", "pilots"]).label.nunique().tolist() == [7] * 4
    runs = pd.read_csv(tmp_path / "training" / "results.csv")
    runs = runs.loc[runs.groupby("point").accuracy_validation.idxmax()]  # the rounds that load
    # The runs take one step of the same size on the first 16 pilots of the same devices.
    runs = runs.assign(snr_db=runs["link.snr_db"].astype(float))
    both = table.query("pilots == 16").merge(runs, on=["seed", "label", "snr_db"])
    both = both[both.label.str.startswith("OTA")]
    assert len(both) == 8
    assert both.ser.tolist() == pytest.approx(list(1 - both.accuracy_new), abs=1e-3)


@pytest.mark.parametrize(("lowest_at", "tried"), [(30, 1000), (1000, 3000), (10_000, 10_000)])
def test_the_demodulation_study_adapts_for_longer_only_while_that_helps(lowest_at, tried):
    script = runpy.run_path(str(ROOT / "learning/demodulation.py"))
    size, asked = script["Size"](), []

    def rates(alpha):
        for steps in size.steps:
            asked.append(steps)
            yield abs(steps - lowest_at) + abs(alpha - 0.1)

    best = script["best_adaptation"]({alpha: rates(alpha) for alpha in size.alphas}, size)
    assert (best, max(asked)) == ((0.1, lowest_at), tried)
