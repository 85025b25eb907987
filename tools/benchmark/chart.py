"""The README's charts: the speed-up on the common pipelines, and how busy an accelerator is kept."""

import statistics

from tools.benchmark.pipelines import common, suite
from tools.benchmark.report import progress

_OURS, _GREY = "#1f5fbf", "#b5b5b5"
_LOADERS = {
    "torch": ("torch", _GREY),
    "torch's loader, with those options as flags": ("slabloader run, with flags", _OURS),
}


def _pipelines(axes, found):
    ratios = {name: suite.speed_up(result) for name, result in found.items() if name in common.PIPELINES}
    names = sorted(ratios, key=ratios.get)
    titles = [common.PIPELINES[name][0] for name in names]
    bars = axes.barh(titles, [ratios[name] for name in names], color=_OURS)
    axes.bar_label(bars, fmt="{:.1f}x", padding=2, fontsize=8)
    axes.axvline(1, color="#333333", linewidth=0.8, linestyle=":")
    return "Epoch speed over torch, with no code change"


def _utilisation(axes, found):
    for number, (loader, (label, colour)) in enumerate(_LOADERS.items()):
        shares = [100 * statistics.median(each.get(loader, [0])) for each in found.values()]
        places = [row + (number - 0.5) * 0.4 for row in range(len(found))]
        bars = axes.barh(places, shares, 0.4, color=colour, label=label)
        axes.bar_label(bars, fmt="{:.0f}%", padding=2, fontsize=8)
    axes.set_yticks(range(len(found)), [name.replace("-", " ") for name in found])
    axes.invert_yaxis()
    axes.legend(loc="upper center", bbox_to_anchor=(0.4, -0.08), ncols=2, frameon=False, fontsize=8)
    return "Time that an emulated accelerator is busy"


def draw(results, folder):
    """Writes an SVG file for each of the two suites that was run, under that suite's name."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        progress("There are no charts, because matplotlib is not installed.")
        return
    for name, plot in {"pipelines": _pipelines, "utilisation": _utilisation}.items():
        if found := results["suites"].get(name):
            figure = Figure(figsize=(5.5, 3.6), layout="constrained")
            axes = figure.subplots()
            figure.suptitle(plot(axes, found), fontweight="bold", fontsize=11)
            axes.margins(x=0.1, y=0.02)
            axes.tick_params(left=False, labelsize=8.5)
            axes.spines[["top", "right"]].set_visible(False)
            # The same figures give the same file.
            with matplotlib.rc_context({"svg.hashsalt": "slabloader", "svg.fonttype": "none"}):
                figure.savefig(folder / f"{name}.svg", metadata={"Date": None})
