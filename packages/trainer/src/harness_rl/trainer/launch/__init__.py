"""Running this checkout on someone else's machines. Imports without torch."""

from harness_rl.trainer.launch.command import hf_jobs

__all__ = ["hf_jobs"]
