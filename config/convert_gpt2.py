# GPT-2 with a third of its KV cache. It needs no data, but text from your domain helps:
# --dataset=my.txt
init_from = "gpt2"
n_kv_head = 4
