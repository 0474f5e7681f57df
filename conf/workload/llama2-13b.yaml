defaults: [llama2-7b, _self_]
hidden_size: ${by_size:64,5120}
num_hidden_layers: ${by_size:2,40}
num_attention_heads: ${by_size:4,40}
intermediate_size: ${by_size:176,13824}
