# Layers that compute, communicate and activate. It is never trained, so action=infer is its preset.
_target_: trainprint.workloads.dist_inference.DistInference
revision: 1
presets:
  action: infer
  steps: ${by_size:8,10050}
  epochs: null
  batch_size: ${by_size:24,64}
  warmup: ${by_size:1,50}
  seed: 42
  check_frequency: 100
input_size: ${by_size:48,1024}
hidden_size: ${by_size:48,1024}
num_layers: ${by_size:2,1}
computation_kernel: matmul
communication_kernel: allreduce
activation_kernel: relu
