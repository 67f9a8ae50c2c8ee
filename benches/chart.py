"""Draw docs/steps.svg from the first table of docs/performance.md. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
SESSIONS = ["1", "8", "64", "256"]
SERIES = {"actorlm": "#1f6feb", "vLLM": "#d1863a", "floor": "#b0b7c0"}
ROW = re.compile(r"^\| ([\w.-]*) ?\| (actorlm|vLLM|floor) \|(.*)\|$", re.MULTILINE)


def read_table() -> dict[str, dict[str, list[float]]]:
    """Milliseconds a step, by shape and series. An empty first cell continues the shape above."""
    shapes: dict[str, dict[str, list[float]]] = {}
    shape = ""
    first_section = (DOCS / "performance.md").read_text().split("\n## ")[1]
    for first, series, cells in ROW.findall(first_section):
        shape = first or shape
        steps = cells.split("|")[: len(SESSIONS)]
        shapes.setdefault(shape, {})[series] = [float(cell) for cell in steps if cell.strip()]
    return shapes


def main() -> None:
    """Draw a panel of bars for each shape."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "steps", "font.size": 9})
    shapes = read_table()
    figure, panels = plt.subplots(1, len(shapes), figsize=(10, 2.8), layout="constrained")
    for panel, (shape, rows) in zip(panels, shapes.items(), strict=True):
        for index, (series, colour) in enumerate(SERIES.items()):
            places = [place + 0.28 * (index - 1) for place in range(len(rows[series]))]
            panel.bar(places, rows[series], width=0.28, color=colour, label=series)
        count = len(rows["actorlm"])
        panel.set(title=shape, xlabel="sessions", xticks=range(count), xticklabels=SESSIONS[:count])
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("ms a step on an H100; less is better")
    panels[0].legend(frameon=False)
    figure.savefig(DOCS / "steps.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
