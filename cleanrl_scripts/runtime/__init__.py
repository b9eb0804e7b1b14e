"""What surrounds training, written once. It knows no algorithm: a script describes itself in a `declaration`.

`script` is the way in. Each folder imports only from those before it:

    flags         the flags that the runtime adds, their ranges and secrets, the command line
    frameworks    torch and JAX
    environments  making, checking and adapting environments
    frames        where a replay buffer keeps its images
    storage       a run's folder and files
    policies      playing a model
    sharing       uploading a run to the Hugging Face Hub
    training      one run, from its flags to its last file
"""
