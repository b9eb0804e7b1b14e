"""--compile changes the speed and not the result."""

import shutil

import numpy as np
import pytest
import torch
from harness import SOFT, TD3, TORCH, each, train, weights


def check_against_eager(name):
    torch.compiler.reset()
    eager, compiled = (weights(train(name, compile=flag)) for flag in (False, True))
    for key in eager:
        assert np.mean(np.abs(eager[key] - compiled[key]) < 1e-4) > 0.99, key


@each(TORCH)
def test_the_losses_trace_as_whole_graphs(name, monkeypatch, cwd):
    traced, real = [], torch.compile

    def backend(graph, inputs):
        traced.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda loss: real(loss, backend=backend, fullgraph=True))
    check_against_eager(name)
    assert len(traced) == (3 if name in SOFT else 2 if name in TD3 else 1)


@pytest.mark.on_request
@pytest.mark.skipif(not shutil.which("g++"), reason="on a CPU, torch.compile needs a C++ compiler")
@each(TORCH)
def test_compiled_training_matches_eager(name, cwd):
    with torch._inductor.config.patch(fallback_random=True):  # the same noise as without compiling
        check_against_eager(name)
