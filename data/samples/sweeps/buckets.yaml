# For train_gpt: what does sorting batches by length cost? Three runs, otherwise as in crops.yaml.
training.bucket_multiplier: [1, 4, 64]

training.prefix_crop_probability: 0.3
training.seed: 1
model: {d_model: 96, n_heads: 3, n_layers: 2, d_ff: 256, dropout: 0}
training: {device: cpu, cpu_threads: 1, epochs: 3, batch_size: 32, learning_rate: 0.003, eval_every: 200, eval_batches: 0}
