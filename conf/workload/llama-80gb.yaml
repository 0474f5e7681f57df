defaults: [llama-40gb, _self_]
num_hidden_layers: 8
seq_len: 4096
