"""Prints Markdown tables, and writes them with the raw figures and the charts into a folder."""

import argparse
import dataclasses
import json
import logging
import sys
import time
import warnings
from pathlib import Path

from tools.benchmark import (
    chart,
    checks,
    collate_calls,
    epochs,
    goals,
    images,
    lifecycle,
    never_slower,
    pipelines,
    scaling,
    sharing,
    states,
    unchanged,
    utilisation,
)
from tools.benchmark.contenders import CONTENDERS
from tools.benchmark.isolation import TrialFailed
from tools.benchmark.report import Options, machine
from tools.benchmark.workloads import WORKLOADS

FORMAT = 1
PUBLISHED = {
    "pipelines": pipelines.run,
    "images": images.run,
    "utilisation": utilisation.run,
    "epochs": epochs.run,
    "never-slower": never_slower.run,
    "unchanged": unchanged.run,
    "cycle": lifecycle.cycle,
}
SUITES = PUBLISHED | {
    "first-batch": sharing.first_batch,
    "auto": sharing.auto,
    "collate": collate_calls.run,
    "scaling": scaling.run,
    "teardown": lifecycle.teardown,
    "bad-samples": lifecycle.bad_samples,
    "states": states.run,
    "checks": checks.run,
}
_DOCS = Path(__file__).parents[2] / "docs"
_OPENING = """# Benchmarks

`make benchmark BENCHMARK_ARGS="--publish --rounds {rounds}"` wrote this page in one run, with no GPU, on
{machine}.

The speed of a virtual machine drifts, so the loaders take turns, and only figures within one table can be
compared. Each figure is a median, with its range in brackets. A first epoch checks the batches and is not
timed. The consumer reads from every memory page of every batch, and runs no model."""


def parse(argv):
    parser = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)

    def add_list(flag, names):
        def chosen(text):
            words = text.replace(",", " ").split()
            if unknown := [word for word in words or [text] if word not in names]:
                raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(names)}")
            return words

        parser.add_argument(flag, type=chosen, metavar="A,B", help=f"of {', '.join(names)}")

    def positive(text):
        if int(text) < 1:
            raise ValueError
        return int(text)

    add_list("--suites", SUITES)
    add_list("--workloads", [*pipelines.PIPELINES, *WORKLOADS, *never_slower.WORKLOADS, *utilisation.JOBS])
    add_list("--contenders", CONTENDERS)
    parser.add_argument("--rounds", type=positive, default=3, help="fresh processes for each figure (3)")
    parser.add_argument("--workers", type=positive, default=2, help="the setting that is tried beside 0 (2)")
    parser.add_argument("--shrink", type=positive, default=1, help="divides the data, for a trial run")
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
    suites = PUBLISHED if options.publish else arguments.suites or usual
    arguments.out.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    logging.getLogger("slabloader").addHandler(logging.NullHandler())  # fallbacks here are on purpose

    start = time.monotonic()
    results = {"format": FORMAT, "machine": machine(), "options": dataclasses.asdict(options), "suites": {}}
    pages = [f"{results['machine']}. Rounds: {options.rounds}."]
    if options.shrink > 1:
        pages[0] += f" The data is {options.shrink} times too small, so the goals do not apply."
    print(pages[0], end="\n\n", flush=True)
    for name in suites:
        results["suites"][name], page = SUITES[name](options)
        if page:
            pages.append(page)
            print(page, end="\n\n", flush=True)
        results_file.write_text(json.dumps(results, indent=1) + "\n")
        (arguments.out / "results.md").write_text("\n\n".join(pages) + "\n")
    print(goals.page())
    chart.draw(results, arguments.out)
    if options.publish:
        opening = _OPENING.format(rounds=options.rounds, machine=results["machine"])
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
