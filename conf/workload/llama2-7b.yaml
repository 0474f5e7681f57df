# Llama 2 under a linear classifier, on random tokens.
_target_: trainprint.workloads.llama.Llama
revision: 1
presets:
  steps: ${by_size:8,301}
  epochs: null
  batch_size: ${by_size:4,1}
  warmup: 1
  seed: 42
  check_frequency: 20
hidden_size: ${by_size:64,4096}
num_hidden_layers: ${by_size:2,32}
num_attention_heads: ${by_size:4,32}
num_key_value_heads: ${.num_attention_heads}
intermediate_size: ${by_size:176,11008}
vocab_size: ${by_size:128,32000}
max_position_embeddings: 4096
rope_theta: 10000
seq_len: ${by_size:16,512}
dropout: 0.0
attention: math
num_classes: 100
sample_count: 1024
learning_rate: 1.0e-5
