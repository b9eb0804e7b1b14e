"""Trains a JAX script briefly on the CPU, compiles each jitted function that it called for an H100, and prints faults.

python compile_for_gpu.py SCRIPT.py FLAGS_AS_JSON
"""

import importlib
import json
import re
import sys
import warnings
from pathlib import Path

import jax
from jax.experimental import topologies

real_jit, calls = jax.jit, {}


def recording_jit(function, **options):
    compiled, static = real_jit(function, **options), options.get("static_argnums", ())
    static = static if isinstance(static, tuple) else (static,)

    def call(*args):
        leaves = jax.tree.leaves([value for index, value in enumerate(args) if index not in static])
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            shapes = [value if index in static else jax.eval_shape(lambda value: value, value)
                      for index, value in enumerate(args)]  # fmt: skip
            calls[function.__name__, str(shapes)] = compiled, shapes, static
        return compiled(*args)

    call.lower = compiled.lower
    return call


def outline(tree):
    return [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]


def faults_of(compiled, shapes, static, device):
    def on_device(leaf):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=jax.sharding.SingleDeviceSharding(device))

    shapes = [value if index in static else jax.tree.map(on_device, value) for index, value in enumerate(shapes)]
    if re.search(r"\b(\w+_callback|debug_print)\[", str(compiled.trace(*shapes).jaxpr)):  # lowering one needs a GPU
        return ["a host callback"]
    with warnings.catch_warnings(action="ignore"):
        lowered = compiled.lower(*shapes)
    program, faults = lowered.compile(), []
    lines = program.as_text().splitlines()
    if any(" while(" in line and "known_trip_count" not in line for line in lines):
        faults.append("a loop whose condition the host reads")
    if any(" conditional(" in line for line in lines):
        faults.append("a branch whose condition the host reads")
    # Outputs that begin with the like of the first argument are its next value, and must take its memory.
    state = outline(shapes[0])
    if outline(lowered.out_info)[: len(state)] == state:
        state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes[0]))
        if program.memory_analysis().alias_size_in_bytes < state_bytes:
            faults.append("a state that is copied, not donated")
    return faults


def main(path, flags):
    import flax.linen  # noqa: F401  (these two come first, so that their own functions are not recorded)
    import optax  # noqa: F401

    jax.jit = recording_jit
    sys.path.append(str(Path(path).parent))
    script = importlib.import_module(Path(path).stem)
    script.main(script.Args(**json.loads(flags)))
    target = Path(__file__).with_name("h100.txtpb").read_text()
    (device,) = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1").devices
    faults = {}
    for (name, _), call in calls.items():
        if name != "init":
            faults[name] = sorted({*faults.get(name, []), *faults_of(*call, device)})
    print(json.dumps(faults))


if __name__ == "__main__":
    main(*sys.argv[1:])
