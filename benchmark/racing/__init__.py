"""Times a training run, ours or SBX's, from its start until its training return reaches a target."""
