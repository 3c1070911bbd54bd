"""From docs/results, draw the figure of gains and fill each table marked `<!-- name -->`."""

import re
from statistics import mean

import matplotlib
from tables import RESULTS_DIRECTORY, load_table
from tabulate import tabulate

from openood_replicas.reporting.figures import plot_gains
from openood_replicas.reporting.method_results import list_method_results
from openood_replicas.reporting.plots import STYLE

NETWORKS = {"resnet18_linear": "Half-width ResNet-18", "densenet": "DenseNet-100"}
GROUPS = ("nearood", "farood")
ODD_IMAGE_TITLES = {
    "named right": "Known images given the correct class",
    "false alarms": "Known images flagged",
    "near caught": "Near OOD flagged (tumor, other breeds)",
    "far caught": "Far OOD flagged",
}


def select_rows(rows, **filters):
    return [row for row in rows if all(row[key] == str(value) for key, value in filters.items())]


def format_number(row, key, number_format=".2f"):
    text = format(float(row[key]), number_format)
    if row.get(f"{key}_interval_low") and key != "AUROC":
        low, high = (
            format(float(row[f"{key}_interval_{end}"]), number_format) for end in ("low", "high")
        )
        return f"{text} [{low}, {high}]"
    return text


def format_near_far(rows, key="AUROC", number_format=".2f", **filters):
    return [
        format_number(select_rows(rows, dataset=group, **filters)[0], key, number_format)
        for group in GROUPS
    ]


def iter_margin_rows(name):
    """Yield the margin of `replica_fusion` in each case of the table `name`."""
    rows = load_table(name)
    for case in dict.fromkeys(row["case"] for row in rows):
        cells = {"Case": f"`{case}`"}
        for row in select_rows(rows, case=case, postprocessor="replica_fusion"):
            best, group = float(row["AUROC"]) - float(row["margin"]), row["group"].title()
            margin, low, high = (float(row[f"margin{end}"]) for end in ("", "_low", "_high"))
            cells[f"{group}: best clean"] = f"{best:.1f} `{row['best_clean']}`"
            cells[f"{group}: margin"] = f"{margin:+.1f} [{low:+.1f}, {high:+.1f}]"
        yield cells


def summarize_cases(rows, name, aggregate, key="margin"):
    groups = (select_rows(rows, postprocessor=name, group=group) for group in ("near", "far"))
    return " / ".join(f"{aggregate(float(row[key]) for row in matches):+.1f}" for matches in groups)


def iter_ranking_rows(*names):
    suite, fresh = load_table("suite"), load_table("fresh")
    detectors = {row["postprocessor"] for row in suite if not row["gain"]} | {"replica_fusion"}
    detectors = {name for name in detectors if not name.endswith("*")}
    means = {
        name: mean(float(row["margin"]) for row in select_rows(suite, postprocessor=name))
        for name in detectors
    }
    for name in names or sorted(means, key=means.get, reverse=True):
        cells = {"Detector": f"`{name}`"}
        for title, rows in (("Suite", suite), ("Fresh cases", fresh)):
            cells[f"{title}, mean"] = summarize_cases(rows, name, mean)
            cells[f"{title}, worst"] = summarize_cases(rows, name, min)
        yield cells


def iter_gains_rows():
    suite, fresh = load_table("suite"), load_table("fresh")
    for name in dict.fromkeys(row["postprocessor"] for row in suite if row["gain"]):
        cells = {"Detector": f"`{name}`"}
        for title, rows in (("Suite", suite), ("Fresh cases", fresh)):
            cells[f"{title}, mean"] = summarize_cases(rows, name, mean, "gain")
            cells[f"{title}, worst"] = summarize_cases(rows, name, min, "gain")
        yield cells


def iter_small_classes_rows():
    rows = load_table("small_classes")
    for name in dict.fromkeys(row["postprocessor"] for row in rows):
        cells = {"Detector": f"`{name}`"}
        for task, count in dict.fromkeys((row["task"], row["per_class"]) for row in rows):
            matches = select_rows(rows, task=task, per_class=count, postprocessor=name)
            cells[f"{task}, {count}"] = " / ".join(
                format_number(row, "AUROC", ".0f") for row in matches
            )
        yield cells


def iter_sampling_rows():
    for name in NETWORKS:
        rows = load_table(f"sampling_{name}")
        gain = format_near_far(rows, "AUROC_gain", "+.2f", replicas=8)
        random = " / ".join(format_near_far(rows, replicas=32))
        yield {
            "Network": NETWORKS[name],
            "32 random": random,
            "8 stratified, near": gain[0],
            "far": gain[1],
        }


def iter_paper_means_rows():
    rows = [row for row in load_table("paper_cifar10") if row["dataset"] not in GROUPS]
    clean = select_rows(rows, replicas=0)
    for count in (1, 8, 32):
        matches = select_rows(rows, replicas=count)
        cells = {"Replicas": count}
        for title, key in (("AUROC", "AUROC"), ("FPR95", "FPR@95_ID_positive")):
            changes = [float(a[key]) - float(b[key]) for a, b in zip(matches, clean, strict=True)]
            better = sum((change > 0) == (key == "AUROC") for change in changes)
            cells[f"{title}, mean change"] = (
                f"{mean(changes):+.2f} (better in {better} of {len(changes)})"
            )
        accuracies = format_number(matches[0], "ACC_replicas"), format_number(matches[0], "ACC")
        yield cells | {"Accuracy of a replica": "{} (clean {})".format(*accuracies)}


def iter_finetuned_rows():
    rows = load_table("finetuned_densenet")
    for name in dict.fromkeys(row["postprocessor"] for row in rows):
        [svhn] = select_rows(rows, postprocessor=name, dataset="svhn")
        near, far = format_near_far(rows, postprocessor=name)
        yield {
            "Detector": f"`{name}`",
            "SVHN": format_number(svhn, "AUROC"),
            "Near": near,
            "Far": far,
        }


def iter_speed_rows(*names):
    for name in names:
        rows = select_rows(load_table("speed"), row=name)
        for machine, fraction in dict.fromkeys((row["machine"], row["share"]) for row in rows):
            head = {"Row": f"`{name}`", "Machine": machine, "Share": fraction}
            for index, row in enumerate(select_rows(rows, machine=machine, share=fraction)):
                seconds = format_seconds(row["median"])
                if row["runs"] != "1":
                    seconds += f" ({format_seconds(row['least'])} to {format_seconds(row['most'])})"
                cells = (dict.fromkeys(head, "") if index else head) | {
                    "Who": row["who"],
                    "Seconds": seconds,
                    "Times the first": format_number(row, "times_ours") if index else "",
                }
                yield cells | ({"Peak GB": format_number(row, "peak_gb")} if row["peak_gb"] else {})


def format_seconds(text):
    return format(float(text), ".0f" if float(text) >= 100 else ".3g")


def draw_gains():
    rows = [
        row
        | {
            "replicas": int(row["replicas"]),
            "AUROC_gain": float(row["AUROC_gain"]),
            "AUROC_gain_interval": [
                float(row[f"AUROC_gain_interval_{e}"]) for e in ("low", "high")
            ],
        }
        for row in load_table("paper_cifar10")
        if row["AUROC_gain"]
    ]
    with matplotlib.rc_context(STYLE):
        plot_gains(list_method_results(rows)).savefig(RESULTS_DIRECTORY / "gains.png", dpi=200)


def iter_false_alarms_rows():
    for row in load_table("false_alarms"):
        span = " to ".join(format_number(row, f"range_{end}") for end in ("low", "high"))
        yield {
            "Rate, %": format_number(row, "rate", "g"),
            "Flagged, %": format_number(row, "realised"),
            "95% expected range": span,
        }


def iter_odd_images_rows():
    tiles, breeds = load_table("odd_tiles"), load_table("odd_breeds")
    for rows in zip(tiles, breeds, strict=True):
        cells = {"Percent": ODD_IMAGE_TITLES[rows[0]["figure"]]}
        for title, row in zip(("Tissue", "Dog breeds"), rows, strict=True):
            fraction, low, high = (
                format_number(row, k, ".1f") for k in ("percent", "range_low", "range_high")
            )
            cells[title] = f"{fraction} [{low}, {high}] of {row['images']}"
        yield cells


def iter_groups_rows():
    rows = load_table("groups")
    for task in dict.fromkeys(row["task"] for row in rows):
        yield {"Groups": f"`{task}`"} | {
            f"Split by {row['split']}": " ± ".join(
                format_number(row, k, ".1f") for k in ("mean", "error")
            )
            for row in select_rows(rows, task=task)
        }


def iter_imagenet_recipes_rows():
    rows = select_rows(load_table("imagenet_photos"), part="val", dataset="farood")
    for recipe in dict.fromkeys(row["recipe"] for row in rows):
        title = f"Crop to {recipe.partition('=')[2]}" if "=" in recipe else f"`{recipe}`"
        yield {"Recipe": title} | {
            f"`{row['postprocessor'].removeprefix('replica_')}`": f"{float(row['AUROC_gain']):+.1f}"
            for row in select_rows(rows, recipe=recipe, replicas=4)
        }


def iter_detector_gains(rows):
    """Yield (name, AUROC with its interval, gain with its interval) of each clean detector."""
    for row in select_rows(rows, replicas=0):
        [replicas] = select_rows(rows, postprocessor=f"replica_{row['postprocessor']}")
        low, high = (format_number(row, f"AUROC_interval_{end}", ".1f") for end in ("low", "high"))
        auroc = f"{format_number(row, 'AUROC', '.1f')} [{low}, {high}]"
        yield f"`{row['postprocessor']}`", auroc, format_number(replicas, "AUROC_gain", "+.1f")


def iter_imagenet_photos_rows():
    rows = select_rows(load_table("imagenet_photos"), part="test", dataset="farood")
    for cells in iter_detector_gains(rows):
        yield dict(zip(("Detector", "Clean AUROC", "Gain"), cells, strict=True))


def iter_tumor_rows():
    rows, lines = select_rows(load_table("pathmnist"), task="openset", dataset="nearood"), {}
    for backbone in dict.fromkeys(row["backbone"] for row in rows):
        for name, auroc, gain in iter_detector_gains(select_rows(rows, backbone=backbone)):
            cells = {backbone: auroc, f"Gain, {backbone}": gain}
            lines[name] = lines.get(name, {"Detector": name}) | cells
    yield from lines.values()


def iter_int8_rows():
    rows = load_table("int8")
    for name in dict.fromkeys(row["postprocessor"] for row in rows):
        cells = {"Detector": f"`{name}`"}
        for case in dict.fromkeys(row["case"] for row in rows):
            matches = select_rows(rows, case=case, postprocessor=name)
            changes = " / ".join(format_near_far(matches, "change", "+.2f"))
            used = matches[0]["precision"]
            cells[f"`{case}`"] = changes if used == "int8" else f"falls back to {used}"
        yield cells


TABLES = {
    "suite": lambda: iter_margin_rows("suite"),
    "fresh": lambda: iter_margin_rows("fresh"),
    "leaders": lambda: iter_ranking_rows("replica_fusion", "nnguide", "nci", "fdbd", "ebo", "knn"),
    "tumor": iter_tumor_rows,
    "speed_runs": lambda: iter_speed_rows("replica_knn", "free"),
    "sampling": iter_sampling_rows,
    "paper_means": iter_paper_means_rows,
    "finetuned": iter_finetuned_rows,
    "ranking": iter_ranking_rows,
    "gains": iter_gains_rows,
    "small_classes": iter_small_classes_rows,
    "false_alarms": iter_false_alarms_rows,
    "odd_images": iter_odd_images_rows,
    "groups": iter_groups_rows,
    "imagenet_recipes": iter_imagenet_recipes_rows,
    "imagenet_photos": iter_imagenet_photos_rows,
    "int8": iter_int8_rows,
}


def fill_tables(text):
    def format_table(match):
        table = tabulate(TABLES[match[1]](), "keys", "github", disable_numparse=True)
        return f"<!-- {match[1]} -->\n\n{table}\n\n<!-- /{match[1]} -->"

    return re.sub(r"<!-- (\w+) -->.*?<!-- /\1 -->", format_table, text, flags=re.DOTALL)


if __name__ == "__main__":
    draw_gains()
    for page in (
        RESULTS_DIRECTORY.parents[1] / "README.md",
        *RESULTS_DIRECTORY.parent.glob("*.md"),
    ):
        page.write_text(fill_tables(page.read_text("utf-8")), "utf-8")
