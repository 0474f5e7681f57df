# GPT-2 under a linear classifier, on random tokens.
_target_: trainprint.workloads.gpt2.Gpt2
revision: 1
presets:
  steps: ${by_size:8,301}
  epochs: null
  batch_size: ${by_size:4,1}
  warmup: 1
  seed: 42
  check_frequency: 20
hidden_size: ${by_size:64,768}
num_hidden_layers: ${by_size:2,12}
num_attention_heads: ${by_size:4,12}
intermediate_size: null  # four times hidden_size
vocab_size: ${by_size:128,50257}
max_position_embeddings: 1024
seq_len: ${by_size:16,128}
dropout: 0.1
attention: math
num_classes: 100
sample_count: 1024
learning_rate: 1.0e-5
