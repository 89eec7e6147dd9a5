# JustGRPO-Fast on GSM8K. Not run at full size; docs/objectives.md lists the departures from its authors.
extends: justgrpo-gsm8k
estimator: {name: high_entropy, options: {share: 0.25}}
training: {output_dir: runs/justgrpo-fast-gsm8k}
