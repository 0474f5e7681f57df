# Click-through prediction from slot files. The slots are those of the Criteo data.
_target_: trainprint.workloads.ctr.Ctr
revision: 1
reads: slots
presets:
  steps: null
  epochs: ${by_size:2,4}
  batch_size: 64
  warmup: 1
  seed: 42
  check_frequency: 20
label_slot: click
sparse_slots: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26]
dense_slots: ["dense_feature:13"]
num_embeddings: ${by_size:1001,1000001}
embedding_dim: 9
hidden_sizes: ${by_size:[64,32,16,16],[512,256,128,32]}
learning_rate: ${by_size:1.0e-2,1.0e-3}
