"""The callbacks and loggers that every run has, whatever its config says."""

from trainctl.callbacks.progress.display import Display
from trainctl.distributed.strategy import Strategy
from trainctl.engine.job import Job
from trainctl.loggers.sample_files import SampleFiles


def add_observers(job: Job, strategy: Strategy) -> None:
    """Add the progress display and the logger of sample files on rank 0.

    The job's dicts may belong to the caller, so they are replaced and not modified.
    """
    if strategy.rank == 0:
        job.callbacks = job.callbacks | {"_display": Display(job.config)}
        job.loggers = job.loggers | {"_samples": SampleFiles()}
