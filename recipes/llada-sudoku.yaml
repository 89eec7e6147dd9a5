# LLaDA-8B-Instruct on 4x4 Sudoku, tested on unseen solution grids. Not run at full size.
extends: llada-gsm8k
data: {task: sudoku}
rewards:
  - {name: sudoku, options: {partial: true}}
  - {name: format, weight: 0.1}
training: {output_dir: runs/llada-sudoku}
