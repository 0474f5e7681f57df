defaults: [resnet101, _self_]
block: basic
depths: ${by_size:[1,1,2,1],[2,2,2,2]}
