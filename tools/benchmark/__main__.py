"""Prints Markdown tables, and writes them with the raw figures and the charts into a folder."""

import argparse
import dataclasses
import json
import logging
import sys
import time
import warnings
from pathlib import Path

from slabwatch.command import count
from tools.benchmark import chart, epochs, goals, lifecycle, never_slower, unchanged, utilisation
from tools.benchmark.contenders import CONTENDERS
from tools.benchmark.isolation import TrialFailed
from tools.benchmark.pipelines import files, suite
from tools.benchmark.report import Options, machine, progress
from tools.benchmark.workloads import WORKLOADS

FORMAT = 2
# Each suite has as many rounds as let the whole benchmark end in about a quarter of an hour on two cores.
SUITES = {
    "pipelines": (suite.run, 3),
    "utilisation": (utilisation.run, 3),
    "epochs": (epochs.run, 1),
    "never-slower": (never_slower.run, 2),
    "unchanged": (unchanged.run, 2),
    "cycle": (lifecycle.run, 3),
}
_DOCS = Path(__file__).parents[2] / "docs"
_OPENING = """# Benchmarks

`make benchmark BENCHMARK_ARGS="{words}"` wrote this page in one run, with no GPU, on
{machine}.

The speed of a virtual machine drifts, so the loaders take turns, and only figures within one table can be
compared. Each figure is a median, with its range in brackets where it had several rounds.
A first epoch checks the batches, and is not timed. The consumer reads from every memory page of every batch,
and runs no model."""


def parse(argv):
    parser = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)

    def add_list(flag, names):
        def chosen(text):
            words = text.replace(",", " ").split()
            if unknown := [word for word in words or [text] if word not in names]:
                raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(names)}")
            return words

        parser.add_argument(flag, type=chosen, metavar="A,B", help=f"of {', '.join(names)}")

    def photos(text):
        if not files.pictures_in(folder := str(Path(text).expanduser().absolute())):
            raise argparse.ArgumentTypeError(f"{text!r} is not a folder with JPEG or PNG files")
        return folder

    add_list("--suites", SUITES)
    add_list("--workloads", [*suite.PIPELINES, *WORKLOADS, *never_slower.WORKLOADS, *utilisation.JOBS])
    add_list("--contenders", CONTENDERS)
    parser.add_argument("--rounds", type=count(1), help="for each figure (from 1 to 3, by the suite)")
    parser.add_argument(
        "--workers", type=count(1), default=2, help="of the synthetic workloads, beside 0 (2)"
    )
    parser.add_argument("--shrink", type=count(1), default=1, help="divides the data, for a trial run")
    parser.add_argument("--photos", type=photos, metavar="DIR", help="real photographs for the pipelines")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="(build/benchmark)")
    parser.add_argument("--redraw", action="store_true", help="only draw the charts of an earlier run")
    parser.add_argument("--publish", action="store_true", help="write docs/benchmarks.md and its charts")
    arguments = parser.parse_args(argv)
    is_partial = arguments.suites or arguments.workloads or arguments.contenders or arguments.shrink > 1
    if arguments.publish and is_partial:
        parser.error(
            "--publish needs a whole run: leave out --suites, --workloads, --contenders and --shrink"
        )
    return arguments


def main(argv=None):
    arguments = parse(argv)
    results_file = arguments.out / "results.json"
    if arguments.redraw:
        chart.draw(json.loads(results_file.read_text()), arguments.out)
        return
    options = Options(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Options)})
    # Naming workloads leaves out the suites that have none.
    usual = ["pipelines", "epochs", "utilisation", "never-slower"] if options.workloads else SUITES
    suites = arguments.suites or usual
    arguments.out.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    logging.getLogger("slabloader").addHandler(logging.NullHandler())  # fallbacks here are on purpose

    start = time.monotonic()
    results = {"format": FORMAT, "machine": machine(), "options": dataclasses.asdict(options), "suites": {}}
    pages = [f"{results['machine']}."]
    if options.shrink > 1:
        pages[0] += f" The data is {options.shrink} times too small, so the goals do not apply."
    print(pages[0], end="\n\n", flush=True)
    for name in suites:
        (run, rounds), began = SUITES[name], time.monotonic()
        results["suites"][name], page = run(dataclasses.replace(options, rounds=options.rounds or rounds))
        progress(f"The suite {name} took {time.monotonic() - began:.0f} s.")
        if page:
            pages.append(page)
            print(page, end="\n\n", flush=True)
        results_file.write_text(json.dumps(results, indent=1) + "\n")
        (arguments.out / "results.md").write_text("\n\n".join(pages) + "\n")
    print(goals.page())
    chart.draw(results, arguments.out)
    if arguments.publish:
        words = "--publish" + (f" --rounds {options.rounds}" if options.rounds else "")
        opening = _OPENING.format(words=words, machine=results["machine"])
        (_DOCS / "benchmarks.md").write_text("\n\n".join([opening, *pages[1:]]) + "\n")
        chart.draw(results, _DOCS)
    print(f"Wrote {arguments.out} in {time.monotonic() - start:.0f} s.", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except (TrialFailed, OSError) as error:
        sys.exit(f"benchmark: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
