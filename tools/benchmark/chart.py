"""The README's chart: how many times as fast as stock torch, for each workload."""

from tools.benchmark.contenders import CONTENDERS
from tools.benchmark.report import progress

_OTHERS = [name for name, each in CONTENDERS.items() if each.kind in ("peer", "torch") and name != "torch"]
_SERIES = [
    ("slabloader.DataLoader", ["drop-in", "persistent"], "#1f5fbf"),
    ("Collator in torch's loader", ["plug-in"], "#8fb8ee"),
    ("best other loader, with hand-written NumPy", _OTHERS, "#b5b5b5"),
]
_LABELS = {
    "transform": "Fashion-MNIST, per sample",
    "fused": "Fashion-MNIST, Convert",
    "rows": "small arrays",
    "gather": "TensorDataset",
    "records": "dicts, batch 10,000",
    "images": "224x224 tensors",
    "small": "dicts, batch 32",
    "detection": "ragged boxes",
    "text": "padded tokens",
    "jpeg": "JPEG decoding",
}
_BAR = 0.27


def _speed_up(results, contenders):
    seconds = [results[name]["epoch_s"] for name in contenders if name in results]
    return results["torch"]["epoch_s"] / min(seconds) if seconds else 0


def draw(results, folder):
    best = results["suites"].get("epochs", {}).get("best", {})
    names = [name for name in _LABELS if "torch" in best.get(name, {})]
    if not names:
        return
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        progress("There is no chart, because matplotlib is not installed.")
        return
    names.sort(key=lambda name: -_speed_up(best[name], _SERIES[0][1]))
    figure = Figure(figsize=(8, 1.5 + 0.42 * len(names)), layout="constrained")
    axes = figure.subplots()
    for number, (label, contenders, colour) in enumerate(_SERIES):
        ratios = [_speed_up(best[name], contenders) for name in names]
        if any(ratios):
            places = [row + (number - 1) * _BAR for row in range(len(names))]
            bars = axes.barh(places, ratios, _BAR, color=colour, label=label)
            texts = [f"{ratio:.1f}x" if ratio else "" for ratio in ratios]
            axes.bar_label(bars, texts, padding=2, fontsize=7.5, fontweight="normal" if number else "bold")
    axes.axvline(1, color="#333333", linewidth=0.8, linestyle=":", label="stock torch")
    axes.set_yticks(range(len(names)), [_LABELS[name] for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.margins(x=0.06)
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("Epoch speed over stock torch, each at its best setting", loc="left", fontweight="bold")
    axes.legend(loc="lower right", frameon=False, fontsize=9)
    figure.supxlabel(results["machine"], fontsize=7.5, color="#555555")
    with matplotlib.rc_context({"svg.hashsalt": "slabloader"}):  # the same figures give the same file
        figure.savefig(folder / "chart.svg", metadata={"Date": None})
    figure.savefig(folder / "chart.png", dpi=150)
