# Arithmetic whose right answers are known, so it needs no baseline. A step is one round of all its cases.
_target_: trainprint.probe
revision: 1
presets:
  steps: 1
  warmup: 0
  batch_size: null
seconds: 8 # for each round
