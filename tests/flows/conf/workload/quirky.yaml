_target_: quirky.Quirky
presets: {steps: 4, batch_size: 4}
learning_rate: 0.1
