"""The observers that every run has, whatever its config says."""

from trainctl.callbacks.display import Display
from trainctl.engine.job import Job
from trainctl.loggers.sample_files import SampleFiles
from trainctl.runtime.parallel import Parallel


def add_observers(job: Job, parallel: Parallel) -> None:
    """The job's dicts may be a caller's, so they are not changed."""
    if parallel.rank == 0:
        job.callbacks = job.callbacks | {"_display": Display(job.config)}
        job.loggers = job.loggers | {"_samples": SampleFiles()}
