"""What surrounds training, written once. It knows no algorithm: a script describes itself in a `declaration`.

`script` is the way in. Each folder imports only from those before it:

    flags           the flags that the runtime adds, their ranges and secrets, the command line
    frameworks      torch and JAX
    environments    making, checking and adapting environments
    frame_storage   a replay buffer's frames, compressed or on the GPU
    storage         a run's folder, checkpoints and models
    policies        loading a model and calling it
    evaluation      evaluating a policy, videos and rendering
    loggers         TensorBoard, W&B and the progress bar
    demonstrations  learning from a Minari data set
    hub_upload      uploading a run to the Hugging Face Hub
    training        one run, from its flags to its last file
"""
