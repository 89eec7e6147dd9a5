"""The engine settings that a block-causal model needs."""

from typing import Any

from vllm import envs
from vllm.config.diffusion import DiffusionConfig


class BlockCausalConfig:
    @staticmethod
    def verify_and_update_model_config(model_config: Any) -> None:
        """Sets the length limit so that a sequence ends on a block border."""
        model_config.max_model_len -= model_config.max_model_len % model_config.hf_config.canvas_length

    @staticmethod
    def verify_and_update_config(config: Any) -> None:
        if config.diffusion_config is not None or config.parallel_config.pipeline_parallel_size > 1:
            raise ValueError("An rl-dlm model takes neither --diffusion-config nor pipeline parallelism.")
        # Checked here, since each engine of a dense model is later told that it is the only one.
        if envs.VLLM_SERVER_DEV_MODE and config.parallel_config.data_parallel_size > 1:
            raise ValueError(
                "A data-parallel server returns only its first engine's rollouts to a trainer. "
                "Use --tensor-parallel-size in place of --data-parallel-size."
            )
        config.diffusion_config = DiffusionConfig(canvas_length=config.model_config.hf_config.canvas_length)
        config.attention_config.use_non_causal = True
        config.scheduler_config.async_scheduling = False
        config.scheduler_config.scheduler_cls = "rl_dlm.rollout.vllm.plugin.scheduler.BlockScheduler"
        config.parallel_config.worker_extension_cls = "rl_dlm.rollout.vllm.plugin.worker.WorkerExtension"
