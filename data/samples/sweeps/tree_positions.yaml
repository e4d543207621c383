# For train_yaml: what is each way of telling it the tree worth? Eight runs.
tree_bias: [true, false]
tree_pos_variant: [full, no_depth, no_sibling, sequential]

num_epochs: 15
cpu_threads: 1
