"""The examples in the docs, the import layers and the wheel."""

import ast
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from support import read_code_blocks

from openood_replicas.cli import main
from openood_replicas.data.listing import iter_list_entries

ROOT = Path(__file__).parents[1]
LAYERS = [
    "__init__ __main__ cli",
    "api",
    "plugin adapters deploy training reporting",
    "engine",
    "backbones",
    "data replicas networks detectors config",
    "device errors files introspection names progress results",
]
LAYER_INDICES = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}


@pytest.fixture
def user_directory(tmp_path, data_root, checkpoint, monkeypatch):
    for split in ("train", "val", "test"):
        for _, name, label in iter_list_entries(
            data_root / f"benchmark_imglist/cifar10/{split}_cifar10.txt"
        ):
            (directory := tmp_path / "known" / split / str(label)).mkdir(
                parents=True, exist_ok=True
            )
            shutil.copy(data_root / "images_classic" / name, directory)
    shutil.copytree(data_root / "images_classic/svhn/test", tmp_path / "unknown")
    shutil.copy(checkpoint, tmp_path / "model.ckpt")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("page", "expected"),
    [("data.md", "farood"), ("deployment.md#With your own classifier", "Verdict(label=")],
)
def test_guide_examples_run(page, expected, user_directory, capsys):
    for language, code in read_code_blocks(f"docs/{page}"):
        if language == "yaml":
            Path("pets.yml").write_text(code)
        elif language == "python":
            exec(code, {})
        elif language == "sh":
            for line in code.splitlines():
                assert not main(shlex.split(line)[1:])
    assert expected in capsys.readouterr().out


def test_readme_command_runs(checkpoint, data_root, tmp_path, monkeypatch, capsys):
    [command] = [code for _, code in read_code_blocks("README.md") if "--root" in code]
    flags = shlex.split(command)[2:]
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data_root, "data")
    shutil.copytree(checkpoint.parent, Path(flags[flags.index("--root") + 1], "s0"))
    assert not main(["eval", *flags])
    assert "median of 8 stratified" in capsys.readouterr().out


def test_docs_link_targets_exist():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


def test_imports_follow_layers_without_cycles():
    package, imports = ROOT / "openood_replicas", {}
    for path in package.rglob("*.py"):
        parts = path.relative_to(package).with_suffix("").parts
        imports[parts] = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = (*parts[: -node.level], *filter(None, (node.module or "").split(".")))
                imports[parts] |= {source, *((*source, alias.name) for alias in node.names)}
                assert not source or LAYER_INDICES[source[0]] >= LAYER_INDICES[parts[0]], (
                    path,
                    source,
                )
            elif isinstance(node, ast.ImportFrom):
                assert node.module.partition(".")[0] != "openood" or parts[0] == "plugin", path
    TopologicalSorter(imports).prepare()  # raises on a cycle


def test_wheel_includes_configs(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    assert (tmp_path / "openood_replicas/py.typed").exists()
    command = [sys.executable, "-S", "-c", "from openood_replicas.cli import main; main(['list'])"]
    site_packages = {"PYTHONPATH": str(Path(pytest.__file__).parents[1])}  # without the clone
    process = subprocess.run(
        command, cwd=tmp_path, env=site_packages, capture_output=True, text=True
    )
    assert "crop_flip_pixel" in process.stdout, process.stderr
