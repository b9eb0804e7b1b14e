"""Builds full scripts: a short script's algorithm, word for word, and the runtime modules that it needs.

python -m cleanrl_scripts.bundle                             rebuilds ours
python -m cleanrl_scripts.bundle MINE.py --output FULL.py    builds yours
"""

import argparse
import sys
import tokenize
from pathlib import Path

from .bundling.assembly import BANNER, build
from .bundling.reading import Unfit

PACKAGE = Path(__file__).parent


def stock_scripts() -> dict[Path, str]:
    """The text that each of our full scripts should have."""
    sources = sorted((PACKAGE / "short").glob("[a-z]*.py"))
    return {PACKAGE / path.name: build(read(path), f"cleanrl_scripts/short/{path.name}") for path in sources}


def read(path: Path) -> str:
    with tokenize.open(path) as file:
        return file.read()


def bundle(source: Path, output: Path) -> None:
    if output.exists() and BANNER not in output.read_text(encoding="utf-8", errors="replace"):
        raise Unfit(f"{output} exists and is not a built script; choose another --output")
    output.write_text(build(read(source), source.name), encoding="utf-8")


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?", type=Path, help="a short script; without one, ours are rebuilt")
    parser.add_argument("--output", type=Path, help="where its full edition goes")
    options = parser.parse_args(words)
    if (options.source is None) != (options.output is None):
        parser.error("give a short script and --output together")
    try:
        if options.source:
            bundle(options.source.expanduser(), options.output.expanduser())
            print(f"built {options.output}")
        else:
            for path, text in stock_scripts().items():
                if not path.exists() or read(path) != text:
                    path.write_text(text, encoding="utf-8")
                    print(f"rebuilt {path.name}")
    except (Unfit, OSError, SyntaxError, UnicodeError) as error:
        print(f"error: cannot bundle {options.source or 'the scripts'}: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
