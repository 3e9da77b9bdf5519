# The names that `__init__.py` imports on first use, for editors and type checkers.
from trainctl.api.trainer import Trainer as Trainer
from trainctl.core.batch import one_row_per_sample as one_row_per_sample
from trainctl.core.data import DataModule as DataModule
from trainctl.core.duration import Duration as Duration
from trainctl.core.generative import GenerativeTask as GenerativeTask
from trainctl.core.hooks import Algorithm as Algorithm
from trainctl.core.hooks import Callback as Callback
from trainctl.core.hooks import Logger as Logger
from trainctl.core.hooks import Schedule as Schedule
from trainctl.core.info import DataInfo as DataInfo
from trainctl.core.outputs import ExportSpec as ExportSpec
from trainctl.core.outputs import Origin as Origin
from trainctl.core.outputs import OutputSpec as OutputSpec
from trainctl.core.preprocessor import InputField as InputField
from trainctl.core.preprocessor import Preprocessor as Preprocessor
from trainctl.core.state import State as State
from trainctl.core.task import Loss as Loss
from trainctl.core.task import Task as Task
from trainctl.runner.restore import load as load
from trainctl.utils.errors import InputError as InputError
from trainctl.utils.errors import RunError as RunError

__version__: str
