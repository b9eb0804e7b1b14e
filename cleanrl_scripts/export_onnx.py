"""Writes a run's policy as an ONNX file, from the input `observation` (a batch) to the output `action`."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from .runtime.errors import BadInput


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run's folder, or a model file such as its best_model.safetensors")
    parser.add_argument("--output", type=Path, required=True, help="the file to write")
    options = parser.parse_args(words)
    try:
        if missing := [package for package in ("onnx", "onnxruntime") if find_spec(package) is None]:
            raise BadInput(f'this needs {" and ".join(missing)}: pip install "cleanrl-scripts[onnx]"')
        from .exporting.export import export

        facts = export(options.run.expanduser(), options.output.expanduser())
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(*(f"{name}: {text}" for name, text in facts.items()), f"checked and wrote {options.output}", sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
