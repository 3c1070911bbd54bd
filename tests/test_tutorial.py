"""The tutorial's commands print what the page shows."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from support import read_code_blocks

from openood_replicas.cli import main
from openood_replicas.reporting import page

FILES = {"python": "mine.py", "latex": "paper.tex"}


def remove_measured_values(text):
    """Return `text` without the numbers and best methods' names, which depend on the CPU."""
    text = re.sub(r"(\] +\S+) +[a-z]\S*$", r"\1", text, flags=re.MULTILINE)
    return " ".join(re.sub(r"[-+]?\d+\.\d+\*?|--+", "", text).split())


@pytest.mark.slow
def test_tutorial_examples_match_printed_output(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(page, "iter_figures", lambda report: [])  # slow, and tested with `report`
    try:
        for language, code in read_code_blocks("docs/tutorial.md"):
            if language in FILES:
                Path(FILES[language]).write_text(code)
            elif language == "text":
                assert remove_measured_values(code) in remove_measured_values(
                    capsys.readouterr().out
                )
            elif code.startswith("openood-replicas"):
                assert not main(shlex.split(code)[1:])
    finally:
        sys.modules.pop("mine", None)
    included = re.findall(r"\{(report/.*?)\}", Path("paper.tex").read_text())
    assert len(included) == 4 and all(list(Path().glob(f"{name}*")) for name in included)
    rows = re.findall(r"^(\w[^&\n]*) &", Path("report/table.tex").read_text(), re.MULTILINE)
    assert rows[-3:] == ["KNN + 8 replicas", "Cosine", "Cosine + 8 replicas"]
