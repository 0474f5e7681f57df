# Every setting, with its default. docs/settings.md explains them.
defaults:
  - _self_
  - workload: encoder
  - precision: fp32
  - engine: auto
  - expectations: default

name: null # the workload's name, or a script's command line
node: null # the host name
size: tiny
action: null # train, unless the workload has a preset

# Null takes the workload's preset.
steps: null
epochs: null
warmup: null
batch_size: null
seed: null
check_frequency: null

threads: null # 1; a script under determinism=off keeps its own
device: auto
determinism: strict
every: 1
kinds: null # all
first_step: 1
dry_run: false
calibrate: false # keep what diff needs of this run
timeout: 900
duration: null # of a soak: 90s, 30m, 2h
orchestrator: prefect

init_from: null
resume: null
checkpoint:
  dir: null
  every: null

data:
  train: null
  eval: null
  text_column: null
  label_column: null

baseline:
  missing: null # create, but fail where the variable CI is set

check:
  max_slowdown: null
  allow_drift: false
  drift_rtol: 0.01
  findings: report # or fail
  ignore: [] # codes of findings

fault:
  step: null
  kind: gradient
  tensor: null # the first of its kind
  index: 0
  bit: 0
  rank: 0
  node: null # any
  recurrence: transient
