"""The observers that every run has, whatever its config says."""

from trainctl.callbacks.progress.display import Display
from trainctl.distributed.strategy import Strategy
from trainctl.engine.job import Job
from trainctl.loggers.sample_files import SampleFiles


def add_observers(job: Job, strategy: Strategy) -> None:
    """The job's dicts may be a caller's, so they are not changed."""
    if strategy.rank == 0:
        job.callbacks = job.callbacks | {"_display": Display(job.config)}
        job.loggers = job.loggers | {"_samples": SampleFiles()}
