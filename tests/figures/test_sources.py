"""Results, lists and dicts as sources, and the figure in a notebook."""

import io
import os
import sys
from types import SimpleNamespace

import matplotlib.image
import numpy as np
import pandas as pd
import pytest

import otaflsim
from otaflsim.core.errors import InputError
from otaflsim.figures import bars, plot

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def result(last, **fields):
    table = pd.DataFrame({"round": [0, 5], "accuracy": [0.1, last]})
    return SimpleNamespace(metrics=table, **fields)


def legend(figure):
    (box,) = figure.legends
    return [text.get_text() for text in box.get_texts()]


def test_a_real_result_is_drawn_as_its_metrics_and_left_unchanged(tiny):
    run = otaflsim.run(tiny(rounds=2))
    before = run.metrics.copy()
    drawn = plot(run).axes[0].lines[0].get_xydata()
    np.testing.assert_array_equal(drawn, before[["round", "accuracy"]])
    pd.testing.assert_frame_equal(run.metrics, before)


def test_listed_results_are_not_averaged(tmp_path):
    text = plot([result(0.5), result(0.7)], out=tmp_path / "t.md")
    assert "| table 1 | 50.0 |\n| table 2 | 70.0 |" in text


def test_names_are_shown_as_text_in_their_order_and_redrawn(tmp_path):
    result(0.3).metrics.to_csv(tmp_path / "own.csv", index=False)
    named = {"_z $1$": result(0.5), "=a": result(0.7).metrics, "file": tmp_path / "own.csv"}
    assert legend(plot(named, out=tmp_path / "f.svg")) == [r"_z \$1\$", "=a", "file"]
    assert legend(plot(tmp_path / "f.csv")) == [r"_z \$1\$", "=a", "file"]
    assert legend(plot(named, where="source=file")) == ["file"]
    assert [bar.get_width() for bar in bars(named).axes[0].patches] == [0.5, 0.7, 0.3]


def test_named_folders_stay_apart_and_keep_their_keys(tmp_path):
    for seed, last in enumerate([0.5, 0.7]):
        (folder := tmp_path / str(seed)).mkdir()
        result(last).metrics.to_csv(folder / "metrics.csv", index=False)
        (folder / "manifest.json").write_text('{"status": "done"}')
        (folder / "config.toml").write_text(f"seed = {seed}\nlink.snr_db = 3")
    named = {"one": tmp_path / "0", "two": str(tmp_path / "1")}
    assert "60 ± 10" in plot(list(named.values()), out=tmp_path / "t.md")
    text = plot(named, where="snr_db=3", out=tmp_path / "t.md")
    assert "| one | 50.0 |\n| two | 70.0 |" in text


def test_numbers_as_names_make_an_axis():
    figure = plot({10: result(0.7), -5: result(0.5)}, x="source")
    assert figure.axes[0].lines[-1].get_xydata().tolist() == [[-5, 0.5], [10, 0.7]]


@pytest.mark.parametrize(("status", "mark"), [("diverged", "1D"), ("running", "1U")])
def test_a_result_that_did_not_finish_is_marked(tmp_path, status, mark):
    named = {"bad": result(0.9, status=status), "good": result(0.5, status="done")}
    assert f"| bad | n/a<sup>{mark}</sup> |\n| good | 50.0 |" in plot(named, out=tmp_path / "t.md")


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({}, "nothing to plot"),
        (None, "sources: is a NoneType"),
        ([result(0.5), 3], r"sources\[1\]: is a int"),
        ({"a": [result(0.5)]}, r"sources\['a'\]: is a list.*give their sweep"),
        ({1: result(0.5), "1": result(0.5)}, "two are named '1'"),
    ],
)
def test_other_things_are_refused(sources, message):
    with pytest.raises(InputError, match=message):
        plot(sources)


def test_a_figure_offers_itself_as_an_image():
    image, _ = plot(result(0.5))._repr_png_()
    assert matplotlib.image.imread(io.BytesIO(image)).shape[1] == 3.5 * 300


def test_a_fresh_kernel_shows_a_figure_once_with_or_without_pyplot(pytestconfig):
    pytest.importorskip("ipykernel")
    manager = pytest.importorskip("jupyter_client").KernelManager(ip="127.0.0.1")
    manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel", "-f", "{connection_file}"]
    env = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    manager.start_kernel(env=env | {"PYTHONPATH": str(pytestconfig.rootpath)})
    client = manager.client()

    def images(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]
        return sum("image/png" in message["content"].get("data", {}) for message in messages)

    try:
        client.start_channels()
        client.wait_for_ready(120)
        images("import otaflsim, pandas; t = pandas.DataFrame({'round': [0, 1], 'mse': [2, 1]})")
        assert [images("otaflsim.plot({'a': t})"), images("f = otaflsim.plot(t)")] == [1, 0]
        assert images("import matplotlib.pyplot as plt; plt.plot([1, 2]);") == 1
        assert images("otaflsim.plot(t)") == 1
        assert images("otaflsim.plot(t, ax=plt.gca());") == 1
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
