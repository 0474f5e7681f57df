defaults: [llama-24gb, _self_]
hidden_size: 4096
num_hidden_layers: 4
num_attention_heads: 32
intermediate_size: 11008
seq_len: 3072
