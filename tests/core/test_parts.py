import pytest
import torch

import trainctl
from tests.support.commands import cli, job, refused
from trainctl.core import parts


@pytest.fixture
def warnings(monkeypatch):
    def of(base, **methods):
        said = []
        monkeypatch.setattr(parts.log, "warning", said.append)
        parts.warn_of_idle_methods(base, {"mine": type("Mine", (base,), methods | {"__module__": "user"})()})
        return "\n".join(said)

    return of


def nothing(self):
    pass


@pytest.mark.parametrize(
    ("base", "method", "said"),
    [
        (trainctl.Callback, "on_eval_ended", "Did you mean on_eval_end?"),
        (trainctl.Callback, "on_train_batch_end", "Mine.on_train_batch_end is never called"),
        (trainctl.Algorithm, "on_step_end", "before_step, transform_batch"),
        (trainctl.Algorithm, "initialize", "Did you mean initialise?"),
        (trainctl.Algorithm, "state_dict", "needs both state_dict and load_state_dict"),
        (trainctl.Logger, "log_image", "logger.mine: Mine.log_image is never called"),
    ],
)
def test_a_method_that_nothing_calls(warnings, base, method, said):
    assert said in warnings(base, **{method: nothing})


def test_helpers_are_left_alone(warnings):
    @torch.no_grad()
    def after_step(self, state):
        self.after_move()

    methods = dict.fromkeys(("after_move", "summary", "_on_it", "state_dict", "load_state_dict"), nothing)
    assert warnings(trainctl.Algorithm, after_step=after_step, **methods) == ""


def test_a_job_says_so_and_trains(project):
    (project / "mine.py").write_text("import trainctl\nclass Mine(trainctl.Callback):\n    def on_logs(self): ...")
    assert "Did you mean on_log?" in cli("fit", *job(), "max_duration=1ba", "+callback.x._target_=mine.Mine").err


@pytest.mark.parametrize(
    ("method", "said"),
    [
        ("gradients(self, state, compute): pass", "did not call compute()"),
        ("transform_batch(self, state, batch, draws): pass", "algorithm.x: transform_batch must return"),
        ("loss(self, compute, outputs, batch): return outputs.mean()", "algorithm's loss must return"),
    ],
)
def test_a_hook_that_breaks_its_contract(project, method, said):
    (project / "mine.py").write_text(f"import trainctl\nclass Mine(trainctl.Algorithm):\n    def {method}")
    assert said in refused("fit", *job(), "+algorithm.x._target_=mine.Mine")
