# A wandb sweep over one teacher cache: `wandb sweep launch/sweep.yaml`, then `wandb agent ID`.
# Each trial gets a folder of its own under the recipe's `out`.
program: trainer/main.py
method: grid
metric: {name: val/r2, goal: maximize}
parameters:
  optim.lr: {values: [0.0003, 0.001, 0.003]}
  adapter.width: {values: [512, 1024]}
command: [accelerate, launch, -m, stillhouse, launch/recipes/demo.yaml, out=runs/sweep, "${args}"]
