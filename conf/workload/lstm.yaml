# A stacked LSTM under a linear classifier, on random sequences.
_target_: trainprint.workloads.lstm.Lstm
revision: 1
presets:
  steps: ${by_size:8,102}
  epochs: null
  batch_size: ${by_size:4,1}
  warmup: ${by_size:1,2}
  seed: 42
  check_frequency: 30
input_size: ${by_size:16,256}
hidden_size: ${by_size:64,1024}
num_layers: ${by_size:2,8}
bidirectional: false
seq_len: ${by_size:16,64}
num_classes: 100
sample_count: 1024
learning_rate: 1.0e-5
