site_name: cleanrl-scripts
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Algorithms: [dqn.md, rainbow.md, pqn.md, pqn-recurrent.md, sac.md, td3.md, xqc.md]
  - Robots: [her.md, sac-pixels.md, demonstrations.md]
  - Use: [num-envs.md, environments.md, simulators.md, atari.md, runs.md, deploying.md, coming-from-cleanrl.md]
  - Change and compare: [tutorial.md, regression-reports.md, sweeps.md, studies.md]
  - Measurements: [results.md, easy-tasks.md, speed.md]
  - Reference: [architecture.md, file-formats.md, contributing.md]
