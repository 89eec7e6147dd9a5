# SDAR-8B-Chat on MATH, with Python as a tool. Not run at full size. Start it from a model that makes calls: see docs/turns.md.
extends: sdar-math
sampling: {max_new_tokens: 512}
turns: {tools: [python], max_turns: 4, max_tokens: 2048, max_result_tokens: 256}
training: {output_dir: runs/sdar-math-python}
