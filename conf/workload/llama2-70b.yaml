defaults: [llama2-7b, _self_]
hidden_size: ${by_size:64,8192}
num_hidden_layers: ${by_size:2,80}
num_attention_heads: ${by_size:4,64}
num_key_value_heads: ${by_size:2,8}
intermediate_size: ${by_size:176,28672}
