"""Display names and citations of methods, data sets and networks."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from ..config.yaml_files import CONFIG_DIRECTORY, read_yaml
from ..names import is_import_path

_read_cached = cache(read_yaml)
_TITLES_PATH = Path(__file__).with_name("titles.yml")
_REFERENCES_PATH = Path(__file__).with_name("references.yml")


def get_leaderboard_alias(base: str) -> str | None:
    """Return the leaderboard's name for the detector `base`."""
    names = _read_cached(CONFIG_DIRECTORY / "leaderboard/names.yml")
    spellings = {alias.lower().replace("-", ""): alias for alias in names["known"]}
    return names["aliases"].get(base) or spellings.get(base.replace("_", ""))


def get_method_title(base: str, replicas: int = 0) -> str:
    """Return a title such as "KNN + 8 replicas". `mine:My_Postprocessor` gives "My"."""
    if is_import_path(base):
        attribute = base.partition(":")[2]
        title = (attribute.removesuffix("Postprocessor").strip("_") or attribute).replace("_", "-")
        return add_replica_count(title, replicas)
    title = _read_cached(_TITLES_PATH)["methods"].get(base) or get_leaderboard_alias(base) or base
    return add_replica_count(title, replicas)


def add_replica_count(title: str, replicas: int) -> str:
    """Return the `title` of a detector, followed by its count of `replicas` unless that is 0."""
    return f"{title} + {format_count(replicas, 'replica')}" if replicas else title


def get_set_title(name: str) -> str:
    """Return the title of a data set. `name` may have a group prefix, as in `far/svhn`."""
    name = name.partition("/")[2] if name.startswith(("near/", "far/", "csid/")) else name
    return _read_cached(_TITLES_PATH)["sets"].get(name, name)


def get_network_title(run: dict[str, Any]) -> str:
    """Return the architecture with its nonstandard settings, or "" for external features."""
    arch, qualifiers = run["arch"].removesuffix("_cosine"), []
    if arch.startswith("resnet") and run.get("width") not in (None, 64):
        qualifiers.append(f"width {run['width']}")
    if run.get("temperature"):
        qualifiers.append(f"cosine head, T = {run['temperature']}")
    if run.get("head") == "probe":
        qualifiers.append("linear probe")
    if run.get("head") == "zero-shot":
        qualifiers.append("zero-shot")
    title = _read_cached(_TITLES_PATH)["networks"].get(arch, arch)
    return f"{title} ({', '.join(qualifiers)})" if title and qualifiers else title


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun` in the singular or plural."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def find_citation_key(name: str) -> str | None:
    """Return the BibTeX key of the paper for the method or data set `name`."""
    papers = _read_cached(_REFERENCES_PATH)
    return next((key for key, paper in papers.items() if name in paper["for"]), None)


def format_bibtex(keys: Iterable[str]) -> str:
    """Return the BibTeX entry of each distinct key."""
    entries = []
    for key in dict.fromkeys(keys):
        fields = dict(_read_cached(_REFERENCES_PATH)[key])
        del fields["for"]
        fields["title"] = f"{{{fields['title']}}}"  # The braces preserve capitalization.
        entry_type = "inproceedings" if "booktitle" in fields else "misc"
        if "journal" in fields:
            entry_type = "article"
        body = "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items())
        entries.append(f"@{entry_type}{{{key},\n{body}}}\n")
    return "\n".join(entries)
