# Summary rules for trainprint's own results: trainprint result generate-baseline -sr determinism
version: v0.12
superbench:
  rules:
    fingerprints:
      statistics: [min, max, count]
      categories: Determinism
      aggregate: true
      metrics:
        - model-benchmarks:.*/deterministic_
    speed:
      statistics: [mean, min, max]
      categories: Speed
      aggregate: true
      metrics:
        - model-benchmarks:.*/.*_(step_time|throughput)
