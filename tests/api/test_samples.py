from pathlib import Path

from PIL import Image

import trainctl
from tests.api.support import trainer


class Draws(trainctl.Callback):
    def on_eval_end(self, state, metrics):
        state.log_images("dots", [Image.new("L", (4, 4), 200)])
        state.log_text("words", f"at step {state.clock.step}")


def test_a_run_from_python_keeps_samples_without_any_logger():
    trainer(callbacks=[Draws()], loggers=[]).fit()
    assert len(list(Path("run/samples").rglob("*.png"))) == 2
    assert sorted(path.read_text().strip() for path in Path("run/samples").rglob("*.txt")) == ["at step 3", "at step 6"]
