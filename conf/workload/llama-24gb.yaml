# A Llama that loads a card of this much memory with production's kernels. It is the same at either size.
_target_: trainprint.workloads.llama.Llama
revision: 1
presets:
  precision: bf16
  steps: 40
  epochs: null
  batch_size_per_rank: 4
  warmup: 3
  seed: 42
  check_frequency: 20
hidden_size: 2048
num_hidden_layers: 8
num_attention_heads: 16
num_key_value_heads: 8
intermediate_size: 5632
vocab_size: 32000
max_position_embeddings: 4096
rope_theta: 10000
seq_len: 2048
dropout: 0.0
attention: auto
fused_optimizer: true
num_classes: 100
sample_count: 1048576
learning_rate: 1.0e-5
