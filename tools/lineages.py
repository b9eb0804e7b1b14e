"""Note each script's current fingerprint, so that it goes on resuming the runs of its released texts.

Run it after a change to a script that leaves its stored runs good. With --release, the current texts count as released.
"""

import json
import sys
from pathlib import Path

from cleanrl_scripts.runtime.storage.script_fingerprints import LINEAGES, fingerprint

SCRIPTS = Path(__file__).parent.parent / "cleanrl_scripts"


def main() -> None:
    lineages = json.loads(LINEAGES.read_bytes())
    for name, texts in lineages.items():
        texts["current"] = fingerprint((SCRIPTS / f"{name}.py").read_text(encoding="utf-8"))
        if "--release" in sys.argv and texts["current"] not in texts["released"]:
            texts["released"].append(texts["current"])
    LINEAGES.write_text(json.dumps(lineages, indent=2) + "\n")


if __name__ == "__main__":
    main()
