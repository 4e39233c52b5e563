"""Writes benchmarks/results into the tables and the chart of docs/benchmarks.md."""

import io
import json
import re
from pathlib import Path
from typing import Any

from pidnet_deploy.artifacts.card import format_size
from pidnet_deploy.core.files import write_bytes
from pidnet_deploy.evaluation.machine import Machine

RESULTS = Path(__file__).parent / "results" / "cpu.json"
ZEN_5 = RESULTS.with_name("cpu_zen5.json")  # a copy of RESULTS, from a core with VNNI and BF16
TRAINING = RESULTS.with_name("training.json")
INTERFACES = RESULTS.with_name("interfaces.json")
COMPRESSED = RESULTS.with_name("compressed.json")
DATA = RESULTS.with_name("data.json")
FRAMES = RESULTS.with_name("frames.json")
NETWORKS = RESULTS.with_name("networks.json")
GATE = RESULTS.with_name("gate.json")
PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
HEADLINE = "s-1024x2048"
RATIOS = (  # the peer, its precision if it has several, and ours
    ("ONNX Runtime, stock", "fp32", "fp32"),
    ("torch.compile", "fp32", "fp32"),
    ("OpenVINO, tuned", "fp32", "fp32"),
    ("OpenVINO, tuned, defaults", None, "bf16"),
    ("PyTorch, stock", "fp32", "int8"),
    ("OpenVINO, tuned, defaults", None, "int8"),
    ("OpenVINO, tuned, NNCF", "int8", "int8"),
)
Row = dict[str, Any]


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def title(row: Row) -> str:
    weights = " (random weights)" if row["random"] else ""
    return f"{row['variant'].upper()} {format_size(row['size'])}{weights}"


def label(entry: Row) -> str:
    backend = f" ({entry['backend']})" if entry["backend"] else ""
    return f"{entry['name']}{backend}, {entry['precision'].upper()}"


def find(row: Row, name: str, precision: str | None) -> Row | None:
    matches = (
        e for e in row["entries"] if e["name"] == name and precision in (None, e["precision"])
    )
    return next(matches, None)


def ratios(results: Row) -> str:
    machine, rows, lines = Machine(**results["machine"]), results["rows"], []
    for peer, theirs, ours in RATIOS:
        pairs = [(find(row, peer, theirs), find(row, "ours", ours)) for row in rows.values()]
        cells = [
            f"{a['latency_ms']['p50'] / b['latency_ms']['p50']:.2f}x" if a and b else "-"
            for a, b in pairs
        ]
        if named := next((a for a, b in pairs if a and b), None):
            lines.append([f"Ours {ours.upper()} against {label(named)}", *cells])
    header = ["Speed-up, of medians", *map(title, rows.values())]
    return f"{machine.hardware()}; {machine.software()}.\n\n{table(header, lines)}"


def details(row: Row) -> str:
    scored = row["entries"][0]["miou"] is not None
    lines = [
        [
            label(entry),
            f"{entry['latency_ms']['p50']:.1f}",
            f"{entry['latency_ms']['best']:.1f}",
            f"{entry['fps']:.1f}",
            f"{entry['memory']['host_mib']:.0f}",
            f"{entry['memory']['first_mask_s']:.1f}",
            f"{100 * entry['agreement']:.3f}",
            *([f"{entry['miou']:.2f}"] if scored else []),
        ]
        for entry in row["entries"]
    ]
    header = [
        "Pipeline",
        "Median, ms",
        "Best, ms",
        "Frames/s",
        "Peak MiB",
        "First mask, s",
        "Agree, %",
    ]
    if scored:
        header.append("mIoU")
    return f"### {title(row)}\n\n{table(header, lines)}"


def chart(row: Row, machine: Machine) -> bytes:
    from matplotlib.figure import Figure

    entries = sorted(row["entries"], key=lambda entry: entry["latency_ms"]["p50"], reverse=True)
    figure = Figure((8, 3.6), layout="constrained")
    axes = figure.subplots()
    times = [entry["latency_ms"]["p50"] for entry in entries]
    colours = ["#1f6fb2" if entry["name"] == "ours" else "#b5b5b5" for entry in entries]
    bars = axes.barh([label(entry) for entry in entries], times, color=colours)
    notes = [
        f"{ms:.0f} ms, {e['agreement']:.2%} agree" for ms, e in zip(times, entries, strict=True)
    ]
    axes.bar_label(bars, notes, padding=4, fontsize=9)
    axes.set(xlim=(0, 1.4 * max(times)), xticks=[])
    axes.set_title(f"PIDNet-{title(row)}, image to mask ({machine.hardware()})", fontsize=10)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    return svg(figure)


def svg(figure: Any) -> bytes:
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return file.getvalue()


def compressed_label(entry: Row) -> str:
    return f"{entry['model']}, {entry['runtime']}, {entry['precision'].upper()}"


def compressed(results: Row) -> str:
    """Tabulate each pipeline's latency, and its ratio to the last one's, which is ours in INT8."""
    sizes, machine = results["sizes"], Machine(**results["machine"])
    lines = []
    for entries in zip(*sizes.values(), strict=True):
        miou = entries[-1].get("miou")
        cells = [compressed_label(entries[0]), "untrained" if miou is None else f"{miou:.2f}"]
        for entry, rows in zip(entries, sizes.values(), strict=True):
            for part in ("mask_ms", "network_ms"):
                ms = entry[part]["p50"]
                cells.append(f"{ms:.{1 if ms >= 10 else 2}f} ({ms / rows[-1][part]['p50']:.2f}x)")
        lines.append(cells)
    times = [f"{size} {part}, ms" for size in sizes for part in ("to mask", "network")]
    versions = f"{machine.software()}, ultralytics {results['yolo_training']['version']}"
    header = ["Model, runtime and precision", "mIoU", *times]
    return f"{machine.hardware()}; {versions}.\n\n{table(header, lines)}"


def trade_off(results: Row) -> bytes:
    """Plot the mIoU at CamVid's size against the latency at the largest."""
    from matplotlib.figure import Figure

    (size, large), (_, small) = results["sizes"].items()
    figure = Figure((8, 4), layout="constrained")
    axes, colours = figure.subplots(), dict[str, str]()
    for index, (entry, scored) in enumerate(zip(large, small, strict=True)):
        model, point = entry["model"], (entry["mask_ms"]["p50"], scored["miou"])
        first = model not in colours
        colour = colours.setdefault(model, ("#777777", "#1f6fb2", "#15803d")[len(colours) % 3])
        ours = entry["runtime"] == "ours"
        name = model if model.startswith("YOLO") else f"PIDNet, {model}"
        axes.scatter(
            *point, s=70, c=colour, marker="o" if ours else "s", label=name if first else None
        )
        other_precision = large[index ^ 1]
        runtime = entry["runtime"].replace(" with ", "\n")
        axes.annotate(
            f"{runtime} {entry['precision'].upper()}\n{point[0]:.0f} ms",
            point,
            (0, 9 if ours else -9),
            textcoords="offset points",
            ha="right" if point[0] < other_precision["mask_ms"]["p50"] else "left",
            va="bottom" if ours else "top",
            fontsize=8.5,
            color=colour,
        )
    scores = [entry["miou"] for entry in small]
    hardware = Machine(**results["machine"]).hardware()
    axes.set(
        xlim=(0, None), ylim=(min(scores) - 5, max(scores) + 4), ylabel="mIoU on CamVid val, %"
    )
    axes.set_xlabel(f"Image to mask at {size}, ms ({hardware})")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", frameon=False)
    return svg(figure)


def training(results: Row) -> str:
    slowest = max(latency["p50"] for latency in results["step_ms"].values())
    steps = [
        [name, f"{ms['p50']:.0f}", f"{ms['best']:.0f}", f"{slowest / ms['p50']:.2f}x"]
        for name, ms in results["step_ms"].items()
    ]
    epochs = [[f"{e[key]:.0f}" for key in ("images", "seconds", "mib")] for e in results["epochs"]]
    first = table(["One step", "Median, ms", "Best, ms", "Speed-up"], steps)
    return f"{first}\n\n{table(['Images in one epoch', 'Seconds', 'Peak MiB'], epochs)}"


def sections(results: Row) -> dict[str, str]:
    tools = [[name, f"{seconds:.1f}"] for name, seconds in results.get("tools", {}).items()]
    tables = json.loads(INTERFACES.read_text()) | {"gate": json.loads(GATE.read_text())}
    for file in (DATA, FRAMES, NETWORKS):
        tables |= json.loads(file.read_text())
    return {
        "ratios": ratios(results),
        "zen5": ratios(json.loads(ZEN_5.read_text())),
        "compressed": compressed(json.loads(COMPRESSED.read_text())),
        "details": "\n\n".join(map(details, results["rows"].values())),
        "tools": table(["Command", "Seconds"], tools),
        "training": training(json.loads(TRAINING.read_text())),
        **{name: table(rows[0], rows[1:]) for name, rows in tables.items()},
    }


def main() -> None:
    results, page = json.loads(RESULTS.read_text()), PAGE.read_text()
    for name, text in sections(results).items():
        marked = rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
        page = re.sub(marked, lambda _, text=text: f"{text}\n", page, count=1)
    write_bytes(PAGE, page.encode())
    picture = chart(results["rows"][HEADLINE], Machine(**results["machine"]))
    write_bytes(PAGE.with_name("cpu.svg"), picture)
    if "epochs" in (pruned := json.loads(COMPRESSED.read_text()))["yolo_training"]:
        write_bytes(PAGE.with_name("compressed.svg"), trade_off(pruned))


if __name__ == "__main__":
    main()
