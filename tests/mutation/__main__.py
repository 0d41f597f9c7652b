"""Check seeded mutants against their originals. Exits with 1 if nodewise misjudges any."""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.mutation.mutants import draw_mutant
from tests.mutation.scoring import score, tables


def arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.mutation", description=__doc__)
    parser.add_argument("--count", type=int, default=2000, help="how many mutants")
    parser.add_argument("--seed", type=int, default=0, help="the first mutant's seed; the others follow it")
    parser.add_argument("--only", type=int, metavar="SEED", help="check one mutant, and print it even if it is no miss")
    parser.add_argument(
        "--save", type=Path, metavar="DIR", help="write each miss to DIR/SEED, or --only's mutant to DIR"
    )
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="how many processes")
    return parser.parse_args()


def scores(seeds, jobs):
    if jobs == 1:
        yield from map(score, seeds)
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(score, seeds)


def main():
    options = arguments()
    alone = options.only is not None
    seeds = [options.only] if alone else range(options.seed, options.seed + options.count)
    start, results = time.monotonic(), []
    for result in scores(seeds, options.jobs):
        results.append(result)
        if result.miss or alone:
            print(result, flush=True)
            if options.save:
                draw_mutant(result.seed).save(options.save if alone else options.save / str(result.seed))
    misses, seconds = sum(bool(result.miss) for result in results), time.monotonic() - start
    if not alone:
        print(f"\n{tables(results)}\n{misses} misses in {len(results)} mutants, {len(results) / seconds:.1f} a second.")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
