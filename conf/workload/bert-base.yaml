defaults: [bert-large, _self_]
hidden_size: ${by_size:64,768}
num_hidden_layers: ${by_size:2,12}
num_attention_heads: ${by_size:4,12}
intermediate_size: ${by_size:256,3072}
