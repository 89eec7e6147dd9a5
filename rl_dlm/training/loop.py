"""The training loop, which RL and supervised training share."""

from rl_dlm.training.backend import Backend
from rl_dlm.training.collector import Collector
from rl_dlm.training.objective import Objective
from rl_dlm.training.run import Run


def run_loop(collector: Collector, objective: Objective, backend: Backend, run: Run) -> None:
    while run.begin_step():
        batch = collector.batch_for(run.state.global_step)  # in RL: sampled, graded and planned
        run.begin_update(batch)
        for micro_batch in batch.split(run.args.gradient_accumulation_steps, objective.micro_batch_sizes):
            with backend.accumulating(micro_batch.is_last, objective.dropout):
                loss = backend.forward(objective, micro_batch)  # scores the plans, and applies the loss
                backend.backward(loss.total / batch.normalizer)
            run.end_micro_batch(micro_batch, loss)
        collector.before_update()  # what is sampled ahead is scored while its weights are still there
        update = backend.step(run.state.global_step + 1, run.notify)  # refuses a gradient that is not finite
        run.end_step(update)  # logs, evaluates and saves
