"""The result of an audit, as rows, a CSV file and a self-contained HTML page."""

import base64
from dataclasses import astuple, dataclass, fields
from importlib.resources import files

import numpy as np

from ..data.images import ImageSet
from ..data.preprocessing import ResizeCrop
from ..data.splits import get_common_directory
from ..files import format_csv
from .reference_images import encode_thumbnail

_MAX_SECTION_SIZE, _UNFLAGGED_COUNT, _THUMBNAIL_SIZE = 300, 12, 224


@dataclass(frozen=True)
class AuditRow:
    """The findings for one image.

    Attributes:
        image: Its path, or its row number for a set in memory.
        label: Its given class, or "" without classes.
        score: Higher is more in-distribution. A typical image has 0.
        is_outlier: Whether it is far from the other images.
        suggested_label: The likely class if `is_mislabeled`, and otherwise None.
        is_mislabeled: Whether a probe that was fitted without it prefers another class.
        duplicate_group: A number that it shares with its copies, or None if it has none.
    """

    image: str
    label: int | str
    score: float
    is_outlier: bool
    suggested_label: int | str | None
    is_mislabeled: bool
    duplicate_group: int | None


@dataclass(repr=False)
class AuditReport:
    """A row for each of `images`, with the out-of-fold probability (N,) of each given label."""

    rows: list[AuditRow]
    images: ImageSet
    resize_crop: ResizeCrop
    label_probabilities: np.ndarray

    def __repr__(self) -> str:
        return (
            f"Images: {len(self.rows):,}. Outliers: {sum(row.is_outlier for row in self.rows):,}. "
            f"Likely label errors: {sum(row.is_mislabeled for row in self.rows):,}. "
            f"Duplicate groups: {max(row.duplicate_group or 0 for row in self.rows):,}."
        )

    def format_csv(self) -> str:
        """Return a header and a row for each image, with the lowest scores first."""
        rows = sorted(self.rows, key=lambda row: row.score)
        return format_csv([[field.name for field in fields(AuditRow)], *map(astuple, rows)])

    def render_page(self) -> bytes:
        """Return the page, which has no script and shares the style sheet of the score page."""
        import jinja2  # slow to import

        rows, package = self.rows, files(__package__)
        by_score = sorted(range(len(rows)), key=lambda index: rows[index].score)
        by_probability = self.label_probabilities.argsort(kind="stable")
        by_group = sorted(range(len(rows)), key=lambda index: rows[index].duplicate_group or 0)
        score_page = package.joinpath("page.html").read_text("utf-8")
        template = package.joinpath("audit.html").read_text("utf-8")
        page = jinja2.Template(template, autoescape=True).render(
            report=self,
            style=score_page.partition("<style>")[2].partition("</style>")[0],
            directory=get_common_directory([row.image for row in rows]),
            outliers=[index for index in by_score if rows[index].is_outlier],
            unflagged=[index for index in by_score if not rows[index].is_outlier][
                :_UNFLAGGED_COUNT
            ],
            mislabeled=[index for index in by_probability if rows[index].is_mislabeled],
            duplicates=[index for index in by_group if rows[index].duplicate_group],
            limit=_MAX_SECTION_SIZE,
            encode_image=self._encode_image,
        )
        return page.encode(errors="replace")

    def _encode_image(self, index: int) -> str:
        jpeg = encode_thumbnail(self.images.load_image(index, self.resize_crop), _THUMBNAIL_SIZE)
        return base64.b64encode(jpeg).decode()
