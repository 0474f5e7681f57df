# Mixtral under a linear classifier, on random tokens.
_target_: trainprint.workloads.mixtral.Mixtral
revision: 1
presets:
  steps: ${by_size:8,2112}
  epochs: null
  batch_size: ${by_size:4,32}
  warmup: ${by_size:1,64}
  seed: 42
  check_frequency: 20
hidden_size: ${by_size:64,4096}
num_hidden_layers: ${by_size:2,32}
num_attention_heads: ${by_size:4,32}
num_key_value_heads: ${by_size:2,8}
intermediate_size: ${by_size:64,14336}
num_local_experts: 8
num_experts_per_tok: 2
router_aux_loss_coef: 0.02
vocab_size: ${by_size:128,32000}
max_position_embeddings: 32768
rope_theta: 1000000
seq_len: ${by_size:16,512}
dropout: 0.0
attention: math
num_classes: 100
sample_count: 1024
learning_rate: 1.0e-5
