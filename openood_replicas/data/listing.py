"""Image sets whose files are listed by a directory, an OpenOOD list file or a CSV file."""

import csv
import io
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ..errors import UserError
from .class_order import NamedSet, encode_labels
from .images import DECODING_ERRORS, OOD_LABEL, ImageSet, MissingImagesError

log = logging.getLogger(__name__)
# Includes formats that Pillow may not decode, so that they are an error and are not skipped.
_IMAGE_SUFFIX = re.compile(
    r"\.(avif|bmp|dcm|gif|hei[cf]|jfif|jp2|jpe|jpe?g|jxl|p[bgnp]m|png|tga|tiff?|webp)$",
    re.IGNORECASE,
)
# Accepted CSV headers, in order of priority. Case, spaces and punctuation are ignored.
IMAGE_COLUMNS = ("image", "path", "image_path", "file_path", "file", "file_name", "image_name")
LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category", "target")
_MAX_HEADER_ROW = 20


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def iter_list_entries(path: Path, labeled: bool = True) -> Iterator[tuple[int, str, int]]:
    """Yield `(line number, relative path, label)` for each line `relative/path label`.

    Unless `labeled` is set, a line may omit its label, which is then `OOD_LABEL`.
    """
    for line_number, line in enumerate(map(str.strip, _read_text(path).split("\n")), 1):
        if not line:
            continue
        if match := re.fullmatch(r"(.*?)\s+(-?\d{1,9})", line):
            name, label = match[1], int(match[2])
        elif not labeled:
            name, label = line, OOD_LABEL
        else:
            raise UserError(
                f"{path}, line {line_number}: expected `path label` with an integer label, "
                f"got {line[:80]!r}."
            )
        yield line_number, name.strip('"').replace("\\", "/"), label


def read_list(
    path: Path, image_directory: Path, class_count: int | None = None, lazy: bool = False
) -> ImageSet:
    """Read a list file whose paths are relative to `image_directory`.

    Labels are validated if `class_count` is given. With `lazy`, only the first file must exist.
    """
    files: list[str] = []
    labels = []
    for line_number, name, label in iter_list_entries(path, labeled=class_count is not None):
        origin, file = f"{path}, line {line_number}", os.path.join(image_directory, name)
        if class_count is not None and not 0 <= label < class_count:
            raise UserError(f"{origin}: the label {label} is not from 0 to {class_count - 1}.")
        if not (lazy and files):
            check_image_exists(file, origin)
        files.append(file)
        labels.append(label)
    return replace(ImageSet.from_source(files, labels), unchecked=lazy)


def check_image_exists(file: str, origin: str) -> None:
    """Raise `MissingImagesError`, which names `origin`, unless `file` exists."""
    if not os.path.isfile(file):
        raise MissingImagesError(f"{origin}: the image {file} does not exist.")


class TableRow(NamedTuple):
    """One row of a CSV file of images."""

    line_number: int
    image: str  # with forward slashes
    value: str  # empty if the cell or its column is missing


def read_image_table(path: Path, value_columns: Sequence[str]) -> list[TableRow]:
    """Read the image column of a CSV file, and the first of `value_columns` that it has.

    The delimiter is a comma, a semicolon or a tab. Blank rows and rows above the header are
    skipped. A table of one or two columns needs no header, and may have any.
    """
    rows = _parse_csv(path)
    image_index, value_index = 0, None
    for row_index, (_, cells) in enumerate(rows[:_MAX_HEADER_ROW]):
        if (column_index := _find_column(cells, IMAGE_COLUMNS)) is not None:
            image_index, value_index = column_index, _find_column(cells, value_columns)
            other_indices = [i for i, cell in enumerate(cells) if cell and i != image_index]
            if value_columns and value_index is None and len(other_indices) == 1:
                value_index = other_indices[0]
                log.warning(
                    f"Using the column `{cells[value_index]}` of {path} as `{value_columns[0]}`."
                )
            rows = rows[row_index + 1 :]
            break
    else:
        if any(any(cells[2:]) for _, cells in rows):
            raise UserError(
                f"{path} has more than two columns, so it needs a header row that names the "
                f"columns ({', '.join(['image', *value_columns[:1]])}). Its first row is "
                f"{', '.join(rows[0][1])[:80]!r}."
            )
        value_index = 1
        has_suffix = [bool(_IMAGE_SUFFIX.search(cells[0])) for _, cells in rows[:2]]
        if has_suffix == [False, True]:
            rows = rows[1:]
    return [
        TableRow(
            line_number,
            _get_cell(cells, image_index).replace("\\", "/"),
            _get_cell(cells, value_index),
        )
        for line_number, cells in rows
    ]


def _parse_csv(path: Path) -> list[tuple[int, list[str]]]:
    """Return `(line number, stripped cells)` for each row that is not blank."""
    text = _read_text(path)
    first_lines = text.split("\n", _MAX_HEADER_ROW)[:_MAX_HEADER_ROW]
    # A delimiter occurs in every row, and a comma in a cell only in some.
    delimiter = max("\t;,", key=lambda character: sum(character in line for line in first_lines))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: invalid CSV ({error}).") from error
    return [(line_number, cells) for line_number, cells in rows if any(cells)]


def _find_column(header: list[str], names: Sequence[str]) -> int | None:
    keys = [re.sub(r"[\s_#-]", "", cell.lower()) for cell in header]
    for name in names:
        if (key := name.replace("_", "")) in keys:
            return keys.index(key)
    return None


def _get_cell(cells: list[str], index: int | None) -> str:
    return cells[index] if index is not None and index < len(cells) else ""


def read_csv(path: Path, image_directory: Path, labeled: bool) -> NamedSet:
    """Read a CSV file whose paths are relative to `image_directory`."""
    rows = read_image_table(path, LABEL_COLUMNS if labeled else ())
    files = [os.path.join(image_directory, row.image) for row in rows]
    for row, file in zip(rows, files, strict=True):
        origin = f"{path}, line {row.line_number}"
        if not row.image:
            raise UserError(f"{origin}: the `image` column is empty.")
        check_image_exists(file, origin)
        if labeled and not row.value:
            raise UserError(f"{origin}: {row.image} has no value in a column named `label`.")
    if not labeled:
        return NamedSet(ImageSet.from_source(files))
    labels, class_names = encode_labels([row.value for row in rows], str(path))
    return NamedSet(ImageSet.from_source(files, labels), class_names)


def _is_ignored_file(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def _is_image_file(path: str) -> bool:
    """Use the suffix, or the content of a file that has none.

    Content cannot decide for other suffixes: Pillow opens a camera's raw file as its thumbnail,
    and `a.png.bak` as a duplicate.
    """
    if _IMAGE_SUFFIX.search(path):
        return True
    if os.path.splitext(path)[1] or not os.path.isfile(path):
        return False
    try:
        with Image.open(path, formats=("BMP", "GIF", "JPEG", "PNG", "TIFF", "WEBP")):
            return True
    except DECODING_ERRORS:
        return False


def _iter_files(directory: str, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    if (real_path := os.path.realpath(directory)) in ancestors:
        raise UserError(f"{directory} links back to a directory that contains it. Remove the link.")
    for entry in list(os.scandir(directory)):
        if _is_ignored_file(entry.name):
            continue
        if entry.is_dir():
            yield from _iter_files(entry.path, ancestors | {real_path})
        else:
            yield entry.path


def _scan_directory(directory: Path) -> tuple[list[str], int]:
    """Return the sorted image files below `directory`, and the count of other files."""
    image_files, skipped_files = [], []
    for path in sorted(_iter_files(str(directory))):
        if _is_image_file(path):
            image_files.append(path)
        else:
            skipped_files.append(path)
    if skipped_files:
        log.warning(
            f"Skipping {len(skipped_files):,} of the files in {directory}, which have no known "
            f"image suffix, such as {os.path.relpath(skipped_files[0], directory)}."
        )
    return image_files, len(skipped_files)


def list_image_files(directory: Path) -> list[str]:
    """Return the sorted image files below `directory`, and log one line about other files."""
    return _scan_directory(directory)[0]


def list_class_directories(directory: Path) -> list[str]:
    """Return the subdirectory names, in the order of torchvision's `ImageFolder`."""
    paths = directory.iterdir()
    return sorted(path.name for path in paths if path.is_dir() and not _is_ignored_file(path.name))


def read_image_directory(directory: Path, labeled: bool) -> NamedSet:
    """Read all images below `directory`. If `labeled`, each subdirectory is a class."""
    files, skipped_count = _scan_directory(directory)
    if not labeled:
        return NamedSet(replace(ImageSet.from_source(files), skipped_file_count=skipped_count))
    class_names = list_class_directories(directory)
    label_by_name = {name: label for label, name in enumerate(class_names)}
    labels = []
    for file in files:
        if (name := Path(file).relative_to(directory).parts[0]) not in label_by_name:
            raise UserError(f"{file} has no class. Move it into the subdirectory of its class.")
        labels.append(label_by_name[name])
    return NamedSet(
        replace(ImageSet.from_source(files, labels), skipped_file_count=skipped_count), class_names
    )
