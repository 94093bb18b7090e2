"""The error rates of `compare`'s sequential test on simulated pairs, looked at after every pair.

python benchmarks/compare_simulated.py [--same-cores] [COMPARISONS]

With --same-cores the figures are judged as compiles on the same cores are.
"""

from __future__ import annotations

import argparse
import collections
import math
import random
from collections.abc import Callable

from speedtrap.compare.sequential import CompareVerdict, SequentialTest

FIGURES, MOST_PAIRS = 6, 30
# The logarithm of one process's figure.
NOISES: dict[str, Callable[[random.Random], float]] = {
    "1%": lambda draw: draw.gauss(0, 0.01),
    "3%": lambda draw: draw.gauss(0, 0.03),
    "10%": lambda draw: draw.gauss(0, 0.1),
    "1%, and one process in 20 is 30% slower": lambda draw: draw.gauss(0, 0.01) + 0.26 * (draw.random() < 0.05),
    "0.3%, at two speeds 10% apart": lambda draw: draw.gauss(0, 0.003) + 0.095 * (draw.random() < 0.5),
}


def decide(
    noise: Callable[[random.Random], float], change: float, draw: random.Random, one_speed: bool
) -> tuple[CompareVerdict, int]:
    rule, ratios = SequentialTest(0.05, FIGURES), []
    while len(ratios) < MOST_PAIRS:
        ratios.append(change * math.exp(noise(draw) - noise(draw)))
        if (verdict := rule.judge(ratios, one_speed=one_speed).verdict) is not CompareVerdict.INCONCLUSIVE:
            break
    return verdict, len(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--same-cores", action="store_true")
    parser.add_argument("comparisons", type=int, nargs="?", default=1000)
    arguments, draw = parser.parse_args(), random.Random(0)
    count, one_speed = arguments.comparisons, arguments.same_cores
    for name, noise in NOISES.items():
        unchanged = [[decide(noise, 1, draw, one_speed)[0] for _ in range(FIGURES)] for _ in range(count)]
        alarms = sum(CompareVerdict.WORSE in verdicts or CompareVerdict.BETTER in verdicts for verdicts in unchanged)
        slower = [decide(noise, 1.1, draw, one_speed) for _ in range(count)]
        verdicts = collections.Counter(verdict for verdict, _ in slower)
        print(
            f"{name}: false alarms {alarms / count:.1%}; "
            f"10% slower is found {verdicts[CompareVerdict.WORSE] / count:.1%}, "
            f"called the same {verdicts[CompareVerdict.SAME] / count:.1%}, "
            f"in {sum(n for _, n in slower) / count:.1f} pairs"
        )


if __name__ == "__main__":
    main()
