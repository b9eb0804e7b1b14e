"""Keeps trials that crashed from misleading Optuna's pruner and sampler."""

import optuna
from optuna.trial import FrozenTrial, TrialState


def has_crashed(trial: FrozenTrial) -> bool:
    """Its state is FAIL, but version 0.1 stored it as complete."""
    return "failure" in trial.user_attrs


def without_crashes(study: optuna.Study) -> optuna.Study:
    """A copy in memory, in which each trial that crashed is still running.

    The sampler ignores a failed trial, and would try its neighbours again and again. With `constant_liar` it counts a
    running one among the bad trials, and never among the good. The pruner counts only complete ones.
    """
    copy = optuna.create_study(direction="maximize", sampler=study.sampler)
    for trial in study.trials:
        if has_crashed(trial) or trial.state == TrialState.RUNNING:
            copy.add_trial(
                optuna.create_trial(state=TrialState.RUNNING, params=trial.params, distributions=trial.distributions)
            )
        elif trial.state in (TrialState.COMPLETE, TrialState.PRUNED):
            copy.add_trial(trial)
    return copy


class Pruner(optuna.pruners.MedianPruner):
    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        return super().prune(without_crashes(study), trial)
