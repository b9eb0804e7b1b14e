"""A checkpoint holds whatever a user adds to the agent or the buffer, or the run is refused at its start."""

from pathlib import Path

import jax
import numpy as np
import pytest
from harness import edited, exits, only_run, same_weights, tiny_flags, weights

pytestmark = pytest.mark.usefixtures("cwd")
BUILT = "args.learning_rate, fused=True)\n"
HELPERS = """from collections import Counter, deque


class Average:
    def __init__(self):
        self.total, self.seen = np.zeros(2), 0


class Ticking(nn.Module):
    def __init__(self):
        super().__init__()
        self.ticks = 0
        self.register_buffer("scratch", torch.zeros(()), persistent=False)


class Agent:"""
PARTS = """
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [3, 6, 12, 15], 0.5)
        self.bare, self.count, self.lowest = nn.Parameter(torch.zeros(())), 0, np.full(1, np.inf)
        self.heads = {"a": [nn.Linear(1, 1)], 7: Ticking()}
        self.others = [torch.optim.SGD([self.bare, *self.heads["a"][0].parameters()], 0.1, momentum=0.9)]
        self.rng, self.dice, self.own = np.random.default_rng(0), random.Random(0), torch.Generator()
        self.average, self.recent, self.tally = Average(), deque(maxlen=3), Counter()
"""
STEP = """        self.optimizer.step()
        self.scheduler.step()
        self.others[0].zero_grad()
        (self.heads["a"][0](torch.rand(1, generator=self.own)) + self.bare - 1).square().sum().backward()
        self.others[0].step()
        self.count, self.average.seen = self.count + 1, self.average.seen + 1
        self.heads[7].ticks += 1
        self.heads[7].scratch += 1
        self.average.total += self.rng.random(2) + self.dice.random()
        self.recent.append(np.float32(self.count))
        self.tally[self.count % 3, "x"] += 1
        self.first = getattr(self, "first", batch)  # made while training
"""


def broken_and_unbroken(mine, name):
    """The agent and the buffer at the end of a run that was stopped after 200 steps, and of one that was not."""
    ends, train = [], mine.train
    mine.train = lambda *args: (train(*args), ends.append(args[2:4]))
    flags = tiny_flags(name, {"fault": "SIGTERM", "fault_at": 50}, total_timesteps=300)
    with pytest.raises(SystemExit):
        mine.main(mine.Args(**flags))
    folder = mine.main(mine.Args(resume=str(only_run())))
    Path("cure").touch()
    assert same_weights(weights(folder), weights(mine.main(mine.Args(**flags))))
    return ends


def test_all_of_a_torch_agent_and_its_buffer_come_back():
    counted = ["self.added += 1", "self.added += 1\n        self.sums.append(float(transitions.rewards.sum()))"]
    counted += [
        "        self.terminated = ",
        "        self.sums, self.ones = [], np.ones(32)\n        self.terminated = ",
    ]
    counted += [
        "        num_envs = self.rew",
        "        self.ones[: self.added // 45 * 2] *= self.added > 50\n        num_envs = self.rew",
    ]
    mine = edited(
        "dqn", "class Agent:", HELPERS, BUILT, BUILT + PARTS, "        self.optimizer.step()\n", STEP, *counted
    )

    def facts(agent, buffer):
        return [
            (agent.optimizer.param_groups[0]["lr"], agent.bare.item(), agent.heads["a"][0].weight.item()),
            (agent.count, agent.heads[7].ticks, agent.heads[7].scratch.item(), agent.average.seen),
            (agent.average.total.tolist(), agent.recent, agent.tally, agent.first.actions.tolist()),
            (buffer.sums, buffer.ones.tolist()),
        ]

    resumed, unbroken = (facts(*end) for end in broken_and_unbroken(mine, "dqn"))
    assert resumed == unbroken
    assert (resumed[0][0], resumed[1], resumed[3][1][0]) == (2.5e-4 / 16, (20, 20, 20, 20), 0)


def test_all_of_a_jax_agent_comes_back():
    parts = "        self.key, self.policy, self.count = jax.random.key(3), jnp.zeros(2, jnp.bfloat16), 0\n"
    step = (
        "        self.key, self.policy, self.count = jax.random.split(self.key)[0], self.policy + 1, self.count + 1\n"
    )
    mine = edited(
        "dqn_jax",
        "        self._play = ",
        parts + "        self._play = ",
        "        return losses",
        step + "        return losses",
    )
    (resumed, _), (unbroken, _) = broken_and_unbroken(mine, "dqn_jax")
    assert (resumed.count, resumed.policy.tolist(), resumed.policy.dtype.name) == (20, [20, 20], "bfloat16")
    assert np.array_equal(jax.random.key_data(resumed.key), jax.random.key_data(unbroken.key))


@pytest.mark.parametrize("value", ["iter([1])", "{'file': open(os.devnull)}", "np.array([None])"])
def test_what_cannot_be_saved_is_refused_by_name(value, capsys):
    mine = edited("dqn", BUILT, f"{BUILT}        self.odd = {value}\n")
    assert "a checkpoint cannot hold agent.odd" in exits(2, capsys, mine.main, mine.Args())
    assert not Path("runs").exists()


def test_what_appears_later_and_cannot_be_saved_is_named_and_costs_no_checkpoint(capsys):
    mine = edited(
        "dqn", "        self.optimizer.step()\n", "        self.optimizer.step()\n        self.odd = iter([1])\n"
    )
    folder = mine.main(mine.Args(**tiny_flags("dqn", keep_checkpoint=True)))
    assert "the checkpoint lacks agent.odd" in capsys.readouterr().err
    mine.main(mine.Args(resume=str(folder), total_timesteps=240))
