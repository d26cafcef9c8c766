import shutil
import string
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.cbook import is_math_text
from PIL import Image

from otaflsim.core.errors import InputError
from otaflsim.figures import plot, run_summary, style


def draw(path, width="column"):
    with style.canvas(width) as (figure, ax):
        (handle,) = ax.plot([0, 1], [1, 2], **style.line(0))
        style.legend(ax, [(handle, style.plain(r"_a $\bad{$ b"))])
        ax.set_xlabel(r"$\mu_h$")
    style.save(figure, path, pd.DataFrame({"x": [0, 1]}))
    return ax


@pytest.mark.parametrize("suffix", style.IMAGE_SUFFIXES)
def test_bytes_depend_on_neither_the_date_nor_the_users_settings(tmp_path, monkeypatch, suffix):
    draw(tmp_path / f"a{suffix}")
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "86400")
    with matplotlib.rc_context({"font.size": 30, "savefig.bbox": "tight", "text.usetex": True}):
        before = dict(dict.items(matplotlib.rcParams))
        draw(tmp_path / f"b{suffix}")
        assert dict(dict.items(matplotlib.rcParams)) == before
    assert (tmp_path / f"a{suffix}").read_bytes() == (tmp_path / f"b{suffix}").read_bytes()
    assert (tmp_path / "a.csv").read_text() == "x\n0\n1\n"


def test_pdf_embeds_truetype_at_column_width(tmp_path):
    draw(tmp_path / "a.pdf")
    content = (tmp_path / "a.pdf").read_bytes()
    assert b"/FontFile2" in content
    assert b"/Type3" not in content
    assert b"/MediaBox [ 0 0 252 " in content


def test_page_width_and_a_label_that_begins_with_an_underscore(tmp_path):
    ax = draw(tmp_path / "a.png", "page")
    with Image.open(tmp_path / "a.png") as image:
        assert image.width == 7.16 * 300
    assert ax.get_legend().get_texts()[0].get_text().startswith("_a")


@given(st.text(alphabet="$\\_a{^ "))
def test_plain_text_is_never_mathematics(text):
    assert not is_math_text(style.plain(text))
    assert style.plain(text).replace(r"\$", "$") == text


def test_latex_escapes():
    assert style.latex("50% a_b & \\") == r"50\% a\_b \& \textbackslash{}"


def test_latex_makes_no_ligature_or_paragraph_of_text():
    assert style.latex("--set\r\n\r\ne\u0301 Σ") == r"-{}-set    é $\Sigma$"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_pdflatex_takes_a_table_of_any_labels(tmp_path, make_run):
    names = [string.punctuation, "[a]", "*", r"\undefined", "é ü ß ± ° µ × ²", "σ Λ ≈ ∇ ‖ ℓ ≠ ι √"]
    runs = pd.concat(make_run(0, [0.5], label=name) for name in names)
    plot(runs, out=tmp_path / "t.tex")
    page = r"\documentclass{article}\begin{document}\input{t}\end{document}"
    command = ["pdflatex", "-halt-on-error", "-jobname=page", page]
    done = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stdout.decode(errors="replace")


@pytest.mark.parametrize("options", [{}, {"kind": "bars"}, {"x": "sigma_g", "y": "my.$k^$"}])
def test_labels_are_drawn_as_typed(tmp_path, make_run, options):
    names = ["$a^$", "_b 5$ \\", "c\x00 <&>"]
    runs = pd.concat(
        make_run(0, [0.1, 0.5], {"link.sigma_g": noise, "my.$k^$": name}, label=name)
        for name in names
        for noise in (0.1, 1)
    )
    plot(runs, out=tmp_path / "a.svg", **options)
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    comments = ElementTree.parse(tmp_path / "a.svg", parser).iter(ElementTree.Comment)
    drawn = "".join(comment.text for comment in comments).replace(r"\$", "$")
    assert "$a^$" in drawn and "_b 5$ \\" in drawn


def test_lines_differ_without_colour():
    looks = [style.line(index) for index in range(24)]
    assert len({(look["linestyle"], look["marker"]) for look in looks}) == 24


def test_unknown_suffix_and_width_are_refused(tmp_path):
    with pytest.raises(InputError, match="pdf"):
        draw(tmp_path / "a.jpg")
    with pytest.raises(InputError, match="column or page"):
        draw(tmp_path / "a.pdf", "wide")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "metrics",
    [
        {},
        {"round": [0], "accuracy": [0.1], "accuracy_majority": [0.3]},
        {"round": [0, 5], "accuracy": [0.1, np.nan], "accuracy_unadapted": [None, None]},
        {"round": [0, 5], "accuracy": [0.1, 0.5], "runaway": [0, 1]},
        {"round": [0, 5], "accuracy": [0.5, 0.1], "runaway": [0, 1]},
    ],
)
def test_run_summary_copes_with_little(tmp_path, metrics):
    run_summary(pd.DataFrame(metrics), tmp_path / "curve.svg")
    assert [path.name for path in tmp_path.iterdir()] == ["curve.svg"]
    drawn = (tmp_path / "curve.svg").read_text(encoding="utf-8")
    assert ("Personalised" in drawn) == ("accuracy" in metrics)
    assert ("Runaway" in drawn) == (metrics.get("accuracy") == [0.5, 0.1])
    assert "Before adaptation" not in drawn


def test_importing_is_light_and_drawing_needs_no_pyplot(tmp_path):
    script = (
        "import sys, otaflsim.figures as f; assert 'matplotlib' not in sys.modules\n"
        "import pandas; f.run_summary(pandas.DataFrame(), sys.argv[1])\n"
        "assert not {'matplotlib.pyplot', 'torch', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.png"], check=True)
