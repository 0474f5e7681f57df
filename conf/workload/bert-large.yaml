# BERT under a linear classifier, on random tokens.
_target_: trainprint.workloads.bert.Bert
revision: 1
presets:
  steps: ${by_size:8,201}
  epochs: null
  batch_size: ${by_size:4,1}
  warmup: 1
  seed: 42
  check_frequency: 20
hidden_size: ${by_size:64,1024}
num_hidden_layers: ${by_size:2,24}
num_attention_heads: ${by_size:4,16}
intermediate_size: ${by_size:256,4096}
vocab_size: ${by_size:128,30522}
max_position_embeddings: 512
seq_len: ${by_size:16,64}
dropout: 0.1
attention: math
num_classes: 100
sample_count: 1024
learning_rate: 1.0e-5
