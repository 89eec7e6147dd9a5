# RND1-Base on GSM8K, prompted as its authors' demo does. Not run at full size.
extends: sdar-moe-math
model: {name: radicalnumerics/RND1-Base-0910}
data: {task: gsm8k, chat: false, template: "Question: {prompt}\nPut the final answer in \\boxed{}.\nAnswer:"}
sampling: {max_new_tokens: 256, block_size: 32, steps_per_block: 16}
training: {output_dir: runs/rnd1-gsm8k}
eval:
  sampling: {order: entropy}
