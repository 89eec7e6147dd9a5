# LLaDA-8B-Instruct on generated Countdown problems. Not run at full size.
extends: llada-gsm8k
data: {task: countdown}
rewards:
  - countdown
  - {name: format, weight: 0.1}
training: {output_dir: runs/llada-countdown}
