defaults: [resnet101, _self_]
depths: ${by_size:[1,1,2,1],[3,4,6,3]}
