defaults: [gpt2-small, _self_]
hidden_size: ${by_size:64,1280}
num_hidden_layers: ${by_size:2,36}
num_attention_heads: ${by_size:4,20}
