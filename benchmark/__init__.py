"""Sweeps, regression reports and measurements. Importing this package imports neither torch nor JAX.

The modules here are the commands:

    for users        sweep, rlops, compare, tune, export, sb3
    for maintainers  speed, scaling, emulator, memory, syncs, scale, race (timings);
                     simulate, planted (checks of the verdict)

Each parses flags and calls a function in one of these folders, and a folder imports only from those above it:

    common     flag types, the files of a run folder, Atari ids, git, this machine, tables
    launch     starts, stops and resumes runs: here, on Slurm, or at a git revision
    reading    finds runs, reads their events, groups them by filter
    stats      intervals, verdicts, aggregates
    reports    tables, figures, pages
    tuning     hyperparameter search
    baselines  Stable-Baselines3 and SBX, from our flags
    timing     speed, memory, device syncs
    racing     the time to a target return, for our agents and SBX's
    recipes    one for each table of results
"""

PACKAGE = __name__  # `benchmark` in a clone, and `cleanrl_scripts.benchmark` once installed
