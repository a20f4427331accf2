"""How often the engine finds a placement that exists, and how much more it evicts than it must.

    uv run python -m benchmarks.optimum --seeds 2000 --cache /tmp/optimum
    uv run python -m benchmarks.optimum --show 17
    uv run python -m benchmarks.optimum --tight 12 --seeds 30

`testbed/optimum/` draws the worlds, solves them exactly, and checks that each outcome is legal.
"""

import argparse
import hashlib
import json
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from testbed import optimum
from testbed.optimum.engine import manifests_of, schedule
from testbed.optimum.generator import draw_world
from testbed.optimum.tight_gangs import KINDS, draw_tight_gang
from testbed.optimum.world import GPU, Optimum, Outcome, Place, World, violations

MAX_LISTED = 40


@dataclass(frozen=True)
class Result:
    seed: int
    world: World
    best: Outcome
    any_order: Outcome
    ours: Outcome
    seconds: float

    @property
    def is_placed(self) -> bool:
        return self.ours.places_all(self.world.first)

    @property
    def least(self) -> int:
        return self.world.gpu_of(self.best.evicted)

    @property
    def least_in_any_order(self) -> int:
        return self.world.gpu_of(self.any_order.evicted)

    @property
    def evicted(self) -> int:
        return self.world.gpu_of(self.ours.evicted)


def solved(world: World, cache: Path | None) -> Optimum:
    """An answer is kept for as long as the world, the rules and the solver stay the same."""
    folder = Path(optimum.__file__).parent
    sources = [(folder / name).read_text() for name in ("world.py", "solver.py")]
    file = cache and cache / hashlib.sha256(repr((world, sources)).encode()).hexdigest()
    if file and file.exists():
        return Optimum(*(_outcome(*each) for each in json.loads(file.read_text())))
    # Imported late, so that cached answers can judge a checkout that has no OR-Tools.
    from testbed.optimum.solver import solve

    best = solve(world)
    assert not any(violations(world, each) for each in best), "the solver broke a rule"
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps([(each.places, sorted(each.evicted)) for each in best]))
    return best


def _outcome(places: dict[str, list], evicted: list[str]) -> Outcome:
    return Outcome({name: Place(*place) for name, place in places.items()}, frozenset(evicted))


def measure(seed: int, cache: Path | None) -> Result:
    world = draw_world(seed)
    best, started = solved(world, cache), time.process_time()
    return Result(seed, world, *best, schedule(world), time.process_time() - started)


def report(results: list[Result]) -> bool:
    """Return whether every outcome was legal."""
    feasible = [each for each in results if each.best.places]
    free = [each for each in feasible if not each.best.evicted]
    evicting = [each for each in feasible if each.best.evicted]
    print(
        f"{len(results)} worlds: {len(free)} need no eviction, {len(evicting)} need some, "
        f"and {len(results) - len(feasible)} are infeasible"
    )
    for title, some in (("Feasible", feasible), ("No eviction", free), ("Evictions", evicting)):
        placed = [each for each in some if each.is_placed]
        least = sum(each.evicted == each.least for each in placed)
        print(f"{title}: placed {_part(len(placed), len(some))}, least {_part(least, len(some))}")
    placed = [each for each in feasible if each.is_placed]
    evicted, least = sum(each.evicted for each in placed), sum(each.least for each in placed)
    extra = sum(max(0, each.evicted - each.least) for each in placed)
    print(
        f"GPUs evicted where it placed: {evicted / GPU:g}, against {least / GPU:g}. "
        f"The excess, world by world, is {extra / max(least, 1):.1%}"
    )
    plain = sum(each.evicted == each.least_in_any_order for each in placed)
    print(
        f"With no order of precedence: least {_part(plain, len(feasible))}, "
        f"and {sum(each.least_in_any_order for each in placed) / GPU:g} GPUs"
    )
    slowest = max(results, key=lambda each: each.seconds)
    print(
        f"CPU, with the loading of each world: {sum(each.seconds for each in results):.1f} s, "
        f"and at most {slowest.seconds:.2f} s, for seed {slowest.seed}"
    )
    illegal = [each for each in results if violations(each.world, each.ours)]
    beaten = [each for each in results if each.is_placed and not each.best.places]
    beaten += [each for each in placed if each.evicted < each.least_in_any_order]
    for title, some in {
        "Missed, needing no eviction": [each for each in free if not each.is_placed],
        "Missed, needing evictions": [each for each in evicting if not each.is_placed],
        "Evicted too much": [each for each in placed if each.evicted > each.least],
        "Evicted less, but out of order": [each for each in placed if each.evicted < each.least],
        "Placed where the solver cannot, or for less": beaten,
        "Illegal": illegal,
    }.items():
        print(f"{title}: {len(some)}", *(each.seed for each in some[:MAX_LISTED]), sep="  ")
    return not (illegal or beaten)


def report_tight(seeds: Sequence[int], node_count: int) -> bool:
    """Of gangs that fill the cluster. Return whether every outcome was legal."""
    is_legal = True
    for kind in KINDS:
        worlds = [draw_tight_gang(seed, kind, node_count) for seed in seeds]
        outcomes = [(world, schedule(world)) for world in worlds]
        placed = sum(outcome.places_all(world.first) for world, outcome in outcomes)
        pods = sum(len(world.first.pods) for world in worlds) / len(worlds)
        print(f"{kind}: placed {_part(placed, len(worlds))}, with {pods:.0f} pods on average")
        is_legal &= not any(violations(*each) for each in outcomes)
    return is_legal


def show(result: Result) -> None:
    world = result.world
    for node in world.nodes:
        there = (
            f"{n}/{p.card}" if p.card is not None else n
            for n, p in world.places.items()
            if p.node == node.name
        )
        print(_brief(node), *there)
    for queue in world.queues:
        print(_brief(queue), f"has={world.allocated(queue)} fair={world.fair_share[queue.name]}")
    for job in (*world.running, world.first, *world.later):
        print(_brief(job._replace(pods=())), *(f"\n    {_brief(pod)}" for pod in job.pods))
    for title, outcome in (
        ("Solver", result.best),
        ("In any order", result.any_order),
        ("Engine", result.ours),
    ):
        places = {name: place.node for name, place in outcome.places.items()}
        print(f"{title}: {places}, evicting {world.gpu_of(outcome.evicted) / GPU:g} GPUs:", end=" ")
        print(*sorted(outcome.evicted), *violations(world, outcome), sep=", ")


def _brief(record: tuple) -> str:
    name, *fields = record._asdict().items()
    return " ".join([name[1], *(f"{field}={value}" for field, value in fields if value)])


def _part(count: int, whole: int) -> str:
    return f"{count} of {whole} ({count / max(whole, 1):.2%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=2000, help="how many")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="these seeds instead")
    parser.add_argument("--cache", type=Path, help="a folder for the solver's answers")
    parser.add_argument("--show", type=int, metavar="SEED", help="print a world and both answers")
    parser.add_argument("--manifest", type=int, metavar="SEED", help="print a world for `plan`")
    parser.add_argument("--tight", type=int, metavar="NODES", help="gangs that fill so many nodes")
    options = parser.parse_args()
    seeds = options.only or range(options.first, options.first + options.seeds)
    if options.manifest is not None:
        yaml.safe_dump_all(manifests_of(draw_world(options.manifest)), sys.stdout)
    elif options.show is not None:
        show(measure(options.show, options.cache))
    elif options.tight:
        sys.exit(not report_tight(seeds, options.tight))
    else:
        sys.exit(not report([measure(seed, options.cache) for seed in seeds]))


if __name__ == "__main__":
    main()
