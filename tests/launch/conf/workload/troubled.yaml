_target_: troubled.Troubled
presets: {steps: 4, batch_size: 6}
sample_count: 24
num_classes: 3
learning_rate: 0.1
