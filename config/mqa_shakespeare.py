# Multi-query attention: one K/V head for all 16 query heads.
# A character model of Shakespeare's plays that trains in minutes on a CPU.
dataset = "shakespeare"
n_layer = 3
n_head = 16
n_kv_head = 1
n_embd = 192
block_size = 128

batch_size = 16
max_iters = 800
eval_interval = 200
learning_rate = 0.01
muon_lr = 0.02
muon_momentum = 0.8
embedding_lr_scale = 1.0
