"""`python -m testbed.faults`: run many seeds, or trace one."""

import gc
import traceback
from argparse import ArgumentParser
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

from headrace.errors import FOUND_A_FAULT
from testbed.faults.mishaps import KINDS
from testbed.faults.storm import QUICK_SEEDS, run_seed

SEEDS_PER_LINE = 250


def main() -> int:
    parser = ArgumentParser("python -m testbed.faults", description="Run seeded faults.")
    parser.add_argument("--seeds", type=int, default=QUICK_SEEDS, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--seed", type=int, help="run only this one, and print all that happens")
    parser.add_argument(
        "--only", nargs="*", choices=KINDS, help="give every seed these mishaps, and no others"
    )
    parser.add_argument("--claims", action="store_true", help="let DRA serve all the GPUs")
    parser.add_argument("--jobs", type=int, default=1, help="how many to run at once")
    options = parser.parse_args()
    if options.seed is not None:
        report = run_seed(options.seed, print, options.only, options.claims)
        print(f"The log's hash is {report.log_hash}")
        return 0
    # Or every full collection would walk all that the imports have made.
    gc.freeze()
    counts, seeds_with, failed = Counter[str](), Counter[str](), 0
    seeds = range(options.first, options.first + options.seeds)
    with ProcessPoolExecutor(options.jobs, get_context("fork")) as processes:
        outcomes = processes.map(partial(_outcome, only=options.only, claims=options.claims), seeds)
        for done, outcome in enumerate(outcomes, 1):
            if isinstance(outcome, str):
                failed += 1
                print(outcome, flush=True)
            else:
                counts += outcome
                seeds_with.update(outcome.keys())
            if not done % SEEDS_PER_LINE:
                print(f"{done:,} seeds have run, and {failed:,} failed", flush=True)
    print(f"{'times':>10} {'seeds':>7}")
    for name, count in sorted(counts.items()):
        print(f"{count:10,} {seeds_with[name]:7,} {name}")
    print(f"{failed:,} of {options.seeds:,} seeds failed")
    return FOUND_A_FAULT if failed else 0


def _outcome(seed: int, only: list[str] | None, claims: bool) -> Counter[str] | str:
    try:
        return run_seed(seed, only=only, claims=claims).counts
    except Exception as error:
        return "".join(traceback.format_exception_only(error))


raise SystemExit(main())
