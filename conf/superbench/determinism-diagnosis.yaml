# Diagnosis rules for trainprint's own results: trainprint result diagnosis -r determinism -b baseline.json
version: v0.12
superbench:
  rules:
    same_bits:
      function: variance
      criteria: 'lambda x: x != 0'
      categories: SDC-Fingerprint
      metrics:
        - model-benchmarks:.*/deterministic_(fingerprint|loss|act_mean|check_count)
    same_setup:
      function: variance
      criteria: 'lambda x: x != 0'
      categories: SDC-Config
      metrics:
        - model-benchmarks:.*/deterministic_config_
    finished:
      function: failure_check
      criteria: 'lambda x: x != 0'
      categories: SDC-Failed
      metrics:
        - model-benchmarks:.*/return_code
