defaults: [mixtral-8x7b, _self_]
hidden_size: ${by_size:64,6144}
num_hidden_layers: ${by_size:2,56}
num_attention_heads: ${by_size:4,48}
intermediate_size: ${by_size:64,16384}
router_aux_loss_coef: 0.001
max_position_embeddings: 65536
