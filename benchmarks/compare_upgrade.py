"""How long the upgrade guide's first comparison takes, and what it decides.

    python benchmarks/compare_upgrade.py [COMPARE'S OPTIONS]...

Run it twice: the first time also installs both environments and downloads the models.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path

from common import cpu_seconds, timed

GUIDE = (Path(__file__).parents[1] / "docs/tutorial/upgrade.md").read_text()


def main() -> None:
    command = shlex.split(re.search(r"^speedtrap compare .*", GUIDE, re.MULTILINE)[0])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("models.py").write_text(re.search(r"```python\n(.*?)```", GUIDE, re.DOTALL)[1])
        cpu_start = cpu_seconds()
        seconds, output = timed([sys.executable, "-m", *command, "--format=json", *sys.argv[1:]])
    record = json.loads(output)
    print(f"{seconds:.0f} s, {record['seconds']:.0f} of them measuring; {cpu_seconds() - cpu_start:.0f} CPU s")
    print(f"load {os.getloadavg()[0]:.1f}")
    for cell in record["cells"]:
        for metric, figure in cell["metrics"].items():
            ratios = " ".join(f"{ratio:.3f}" for ratio in figure["ratios"])
            print(f"{cell['workload']} {metric}: {figure['verdict']}, from {figure['base']:.3g}: {ratios}")


if __name__ == "__main__":
    main()
