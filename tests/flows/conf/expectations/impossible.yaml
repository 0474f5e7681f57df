run:
  - {type: expect_column_values_to_be_between, column: train_loss, max_value: -1}
