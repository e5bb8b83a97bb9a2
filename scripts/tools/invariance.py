"""Run the invariance suite of tests/invariance on a range of seeds.

    uv run scripts/tools/invariance.py 0 2000   # the seeds from 0 to 1,999
    uv run scripts/tools/invariance.py 137      # one seed, with the traceback of its failure

Each seed is one set-up and one relation. The script fails if any result changes, if an error is not
a refusal of jaxtrain's own, or if many set-ups are refused. It prints each refusal, so that you can
judge whether it is sound.
"""

import argparse
import collections
import gc
import os
import sys
import tempfile
import time
from pathlib import Path

import jax

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests import conftest
from tests.invariance.cases import FAMILY, case_of, refusal_of

MOST_REFUSED = 0.05


def outcome_of(seed: int) -> str:
    case = case_of(seed)
    try:
        error = refusal_of(case)
    except Exception as failure:
        outcome, error = "failed", failure
    else:
        outcome = "refused" if error else "unchanged"
    if error:
        print(f"Seed {seed} {outcome}: {case}\n    {' '.join(repr(error).split())[:600]}")
    return outcome


def run_all(seeds: range) -> bool:
    counts: collections.Counter[str] = collections.Counter()
    for seed in seeds:
        counts[outcome_of(seed)] += 1
        if (seed + 1) % (5 * FAMILY) == 0 or seed == seeds[-1]:
            found = ", ".join(
                f"{counts[each]} {each}" for each in ("unchanged", "refused", "failed")
            )
            print(
                f"{counts.total()} set-ups in {time.process_time():.0f} CPU s: {found}", flush=True
            )
        if (seed + 1) % (20 * FAMILY) == 0:  # or the compiled programs fill the memory
            jax.clear_caches()
            gc.collect()
    if counts["failed"]:
        print("To repeat one failure: uv run scripts/tools/invariance.py SEED")
    if is_evasive := counts["refused"] > MOST_REFUSED * counts.total():
        print(f"More than {MOST_REFUSED:.0%} were refused, so too little was compared.")
    return not (counts["failed"] or is_evasive)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, nargs="?", help="the seed after the last")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cache = os.environ.get("JAX_COMPILATION_CACHE_DIR", folder)
        conftest.set_everywhere("jax_compilation_cache_dir", cache)
        conftest.set_everywhere("jax_persistent_cache_min_compile_time_secs", 0)
        conftest.pytest_collection_finish()
        if arguments.end is None:
            print(case := case_of(arguments.first))
            print(refusal_of(case) or "The result is unchanged.")
        elif not run_all(range(arguments.first, arguments.end)):
            sys.exit(1)


if __name__ == "__main__":
    main()
