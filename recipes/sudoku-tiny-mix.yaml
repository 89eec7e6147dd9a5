# The demo's RL run on easy, middling and hard puzzles, drawn by their pass rate.
extends: sudoku-tiny
data:
  task: null
  options: null
  mix:
    - {name: easy, task: sudoku, options: {bare: true, blanks: 4, train_rows: 600, validation_rows: 200, test_rows: 300}}
    - {name: middling, task: sudoku, options: {bare: true, blanks: 8, train_rows: 600, validation_rows: 200, test_rows: 300}}
    - {name: hard, task: sudoku, options: {bare: true, blanks: 11, train_rows: 600, validation_rows: 200, test_rows: 300}}
  curriculum: pass_rate
training: {output_dir: runs/sudoku-tiny-mix}
