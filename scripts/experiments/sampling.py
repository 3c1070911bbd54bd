"""8 stratified replicas against 32 random ones, for `knn`. Extra flags are those of `eval`."""

import argparse
from dataclasses import replace

from tables import save_table

from openood_replicas.api.evaluation import create_job, run_job
from openood_replicas.cli.parser import add_option_flags, read_config
from openood_replicas.config.options import EVAL_OPTIONS
from openood_replicas.config.resolver import create_argument_layer
from openood_replicas.reporting.rows import compute_rows

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name", help="the suffix of the data file, such as resnet18_linear")
add_option_flags(parser, EVAL_OPTIONS)
flags = parser.parse_args()

reports = []
for sampling, count in (("random", 32), ("stratified", 8)):
    layer = create_argument_layer(postprocessor="replica_knn", sampling=sampling, replicas=count)
    reports.append(run_job(create_job(read_config(flags).with_overrides(layer))))
random, stratified = (replace(report.runs[0][-1], matched=None) for report in reports)
# Without `matched` scores, the gain's baseline is the result with 0 replicas: here the random one.
paired = compute_rows([[replace(random, replicas=0), stratified]])
rows = [row | {"replicas": row["replicas"] or 32} for row in paired]
save_table(f"sampling_{flags.name}", rows, reports)
