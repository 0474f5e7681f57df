# One transformer layer that classifies sentences. It is the same at either size.
_target_: trainprint.workloads.encoder.Encoder
revision: 1
reads: sentences
presets: {steps: null, epochs: 3, batch_size: 128, warmup: 1, seed: 0, check_frequency: 20}
hidden_size: 256
num_hidden_layers: 1
num_attention_heads: 8
intermediate_size: 1024
seq_len: 32
dropout: 0.1
attention: math
learning_rate: 1.0e-4
