"""The link-only sweeps with which the radio's pages begin, and the two commands under each."""

import re
import shlex
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLE = re.compile(
    r"```toml\n(# (\S+)\n[^`]+)```\n\n"
    r"Run it with `otaflsim (.+?)`\. Then `otaflsim (.+?)` writes this table:\n\n((?:\|.*\n)+)"
)
PAGES = [page for page in sorted(DOCS.glob("*.md")) if EXAMPLE.search(page.read_text("utf-8"))]


def labels(table):
    return [line.split("|")[1] for line in table.splitlines() if line.startswith("|")]


def test_the_examples_are_found():
    assert DOCS / "links.md" in PAGES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_write_a_table_with_the_rows_of_the_page(page, cli):
    config, name, sweep, plot, table = EXAMPLE.search(page.read_text("utf-8")).groups()
    Path(name).write_text(config, encoding="utf-8")
    for command in (f"{sweep} --set rounds=2", plot):
        status, out, error = cli(*shlex.split(command))
        assert status == 0, f"otaflsim {command}\n{out}{error}"
    assert labels(Path(plot.split()[-1]).read_text("utf-8")) == labels(table)
