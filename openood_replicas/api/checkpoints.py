"""The checkpoint files that a job names, and the leaderboard's if it names none."""

import logging
from pathlib import Path

from ..config.resolver import RunConfig, create_default_layer
from ..config.yaml_files import CONFIG_DIRECTORY, read_yaml
from ..data.download import download_directory
from ..errors import UserError
from ..networks.checkpoint import list_seed_directories
from ..training.demo import get_demo_checkpoint

log = logging.getLogger(__name__)
_RELEASED_SEEDS = ("s0", "s1", "s2")


def add_released_network(config: RunConfig) -> RunConfig:
    """Return `config` with the weights of the leaderboard of `id_data`, if it names no weights."""
    boards = read_yaml(CONFIG_DIRECTORY / "leaderboard/boards.yml")
    board = boards.get(config.id_data) if isinstance(config.id_data, str) else None
    if not board or config.features is not None or config.remove_keys(["arch"]).has_network:
        return config
    if config.arch not in (None, *board["archs"]):
        return config
    hint = "Name the weights with --checkpoint FILE or --root DIR, or add --download for"
    if "released" not in board:
        if not config.download:
            raise UserError(f"{hint} torchvision's, which the leaderboard uses.")
        log.warning("No weights are named, so torchvision's are used, as on the leaderboard.")
        return config.with_layers(create_default_layer(tvs_pretrained=True))
    root = config.data_root / board["released"]
    paths = [root / seed / "best.ckpt" for seed in _RELEASED_SEEDS]
    if config.download:
        download_directory(root, config.data_root, paths)
    if missing_paths := [path for path in paths if not path.is_file()]:
        if config.download:
            raise UserError(f"OpenOOD's archive did not provide {missing_paths[0]}.")
        raise UserError(f"{hint} OpenOOD's released {config.id_data} checkpoints.")
    log.warning(f"No weights are named, so OpenOOD's released checkpoints are used: {root}")
    return config.with_layers(create_default_layer(root=root))


def list_local_boards(data_root: Path) -> list[str]:
    """Return the leaderboard's benchmarks whose image lists are in `data_root`."""
    names = read_yaml(CONFIG_DIRECTORY / "leaderboard/boards.yml")
    return [name for name in names if (data_root / "benchmark_imglist" / name).is_dir()]


def find_checkpoints(config: RunConfig, cache_directory: Path) -> list[Path | None]:
    """Return the file of each seed, or `[None]` for weights that are in no file."""
    if config.root is None:
        if config.id_data in (None, "demo") and not config.has_network:
            return [get_demo_checkpoint(cache_directory)]
        return [config.checkpoint]
    directories = list_seed_directories(config.root)
    if not directories and (config.root / "best.ckpt").is_file():
        directories = [config.root]
    if not directories:
        raise UserError(f"{config.root} has no s0/best.ckpt. For one file, use --checkpoint.")
    return [directory / "best.ckpt" for directory in directories]
