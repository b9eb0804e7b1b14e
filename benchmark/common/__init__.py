"""What every folder uses: flag types, the files of a run folder, Atari ids, git, this machine, tables."""
