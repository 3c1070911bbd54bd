"""The API reference matches the signatures, and the docstrings describe every parameter."""

import inspect
import re
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import openood_replicas
from openood_replicas.deploy.detector import CalibratedDetector, Verdict
from openood_replicas.reporting.report import Report

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/api.md").read_text("utf-8")
SIGNATURES = dict(re.findall(r"^\| `([\w.]+)(\(.*?\))` \|", PAGE, re.MULTILINE))
UNLISTED_METHODS = ["MedMNISTDataModule.prepare_data", "MedMNISTDataModule.setup"]


def resolve_name(name):
    exports = {export: getattr(openood_replicas, export) for export in openood_replicas.__all__}
    namespace = SimpleNamespace(CalibratedDetector=CalibratedDetector, Report=Report, **exports)
    return attrgetter(name)(namespace)


def format_signature(target):
    """Return the signature without `self` and annotations, with generated options collapsed."""
    signature = inspect.signature(inspect.unwrap(target))
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def find_docstring_mismatches(target):
    """Return the parameters that are in only one of the signature and the docstring."""
    parameters = set(inspect.signature(target).parameters) - {"self"}
    section = inspect.cleandoc(target.__doc__).partition("Args:\n")[2]
    section = re.split(r"^\S", section, flags=re.MULTILINE)[0]
    return parameters ^ set(re.findall(r"^    \**(\w+): \S", section, re.MULTILINE))


def test_reference_lists_every_export():
    assert set(openood_replicas.__all__) <= set(re.findall(r"`(\w+)", PAGE))


def test_reference_lists_every_verdict_field():
    [line] = [line for line in PAGE.splitlines() if line.startswith("| `Verdict`")]
    assert set(inspect.signature(Verdict).parameters) <= set(re.findall(r"`(\w+)`", line))


@pytest.mark.parametrize("name", SIGNATURES)
def test_reference_matches_signature(name):
    assert SIGNATURES[name] == format_signature(resolve_name(name))


@pytest.mark.parametrize("name", [*SIGNATURES, *UNLISTED_METHODS])
def test_docstring_describes_every_parameter(name):
    assert not find_docstring_mismatches(resolve_name(name))


def test_find_docstring_mismatches_reports_missing_and_stale_parameters():
    def run_example(first, second, **options):
        """Do something.

        Args:
            first: Described.
            third: No longer an argument.
            **options: Described too.

        Attributes:
            second: Not a parameter's description.
        """

    assert find_docstring_mismatches(run_example) == {"second", "third"}


def test_navigation_and_readme_list_every_page():
    expected = {path.name for path in ROOT.glob("docs/*.md")}
    navigation = yaml.safe_load((ROOT / "mkdocs.yml").read_text("utf-8"))["nav"]
    assert set(re.findall(r"[\w-]+\.md", str(navigation))) == expected
    assert (
        set(re.findall(r"docs/([\w-]+\.md)", (ROOT / "README.md").read_text("utf-8"))) == expected
    )
