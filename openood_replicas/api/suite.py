"""A suite's case: one network and one benchmark, on which all detectors are compared."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ..config.options import EVAL_OPTIONS
from ..config.resolver import ConfigSource, RunConfig, create_layer
from ..config.yaml_files import ensure_list, find_yaml, read_yaml
from ..data.benchmark import STANDARD_SETS, Benchmark
from ..detectors.base import DETECTORS
from ..errors import StrictModel, UserError, parse_model, validate_choices
from ..plugin.importer import find_openood_root
from ..reporting.report import Report
from .evaluation import evaluate_runs
from .job import Job
from .runs import iter_image_runs, open_benchmark


class CaseSchema(StrictModel):
    """The keys that a case has beside the options of `evaluate`."""

    limit: dict[str, Annotated[int, Field(ge=1)]] = Field({})  # the most images, by kind of set
    # Strong detectors that also compete for the best clean result, OpenOOD's if it is installed.
    # A built-in detector that needs a linear head runs only if it is listed here.
    rivals: list[str] = Field(["gen", "fdbd", "nci", "vim"])


@dataclass
class Case:
    """A job with its opened and sampled sets."""

    job: Job
    benchmark: Benchmark

    def evaluate(self) -> Report:
        """Run the job."""
        return evaluate_runs(self.job, iter_image_runs(self.job, self.benchmark))


def load_case(name: str, config: RunConfig, extra_methods: Sequence[str] = ()) -> Case:
    """Open the case `name`. A built-in one's paths start from the data root of `config`."""
    path = find_yaml(name, "suite", "case")
    values = read_yaml(path)
    validate_choices("key of a case", values, [*CaseSchema.model_fields, *EVAL_OPTIONS])
    case_values = {key: values.pop(key) for key in CaseSchema.model_fields if key in values}
    schema = parse_model(CaseSchema, case_values, str(path))
    validate_choices("set to limit", schema.limit, STANDARD_SETS)
    base = path.parent if path == Path(name) else config.data_root
    if isinstance(id_data := values.get("id_data"), dict):
        values["id_data"] = {"name": path.stem, "base": base} | id_data
    elif str(id_data).endswith((".yml", ".yaml")):
        values["id_data"] = base / str(id_data)
    values |= {key: base / values[key] for key in ("checkpoint", "root") if key in values}
    default_methods: list[Any] = [
        f"replica_{name}"
        for name, cls in DETECTORS.items()
        if name in schema.rivals or not cls.needs_linear_head
    ]
    if find_openood_root():
        default_methods += [name for name in schema.rivals if name not in DETECTORS]
    values["postprocessor"] = [
        *ensure_list(values.get("postprocessor", default_methods)),
        *extra_methods,
    ]
    job = Job(config.with_layers(create_layer(ConfigSource.USER_YAML, str(path), values)))
    if len(job.checkpoints) > 1:
        raise UserError(f"{job.config.root} holds several seeds. A case takes one checkpoint.")
    benchmark = open_benchmark(job)
    sets = benchmark.get_datasets()
    for set_name in sets:
        if limit := schema.limit.get(set_name.partition("/")[0]):
            sets[set_name] = sets[set_name].sample(limit)
    benchmark.set_datasets(sets)
    return Case(job, benchmark)
