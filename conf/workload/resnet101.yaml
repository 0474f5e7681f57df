# ResNet, on random images.
_target_: trainprint.workloads.resnet.ResNet
revision: 1
presets:
  steps: ${by_size:8,121}
  epochs: null
  batch_size: ${by_size:4,1}
  warmup: 1
  seed: 42
  check_frequency: 20
block: bottleneck
depths: ${by_size:[1,1,2,1],[3,4,23,3]}
width: ${by_size:8,64}
image_size: ${by_size:48,224}
num_classes: ${by_size:10,1000}
sample_count: 8192
learning_rate: 1.0e-5
