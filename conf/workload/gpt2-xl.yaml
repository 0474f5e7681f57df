defaults: [gpt2-small, _self_]
hidden_size: ${by_size:64,1600}
num_hidden_layers: ${by_size:2,48}
num_attention_heads: ${by_size:4,25}
