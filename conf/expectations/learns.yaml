# An example: expectations=learns also demands that the model has learnt something.
data:
  - {type: expect_table_row_count_to_be_between, min_value: 100}
run:
  - {type: expect_column_values_to_be_between, column: train_loss, max_value: 0.5}
  - {type: expect_column_values_to_be_between, column: train_accuracy, min_value: 0.76}
