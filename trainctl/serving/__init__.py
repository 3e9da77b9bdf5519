"""A web page on which to try a model, while it trains or afterwards.

Gradio runs in a child of the model's process, so that neither a visitor nor a bad file can hold the interpreter's lock
or crash the model. `model_side/` and `web/` hold the code of the two processes, and `messages` what they exchange.
"""

from trainctl.utils.lazy import exports

__getattr__, __all__ = exports(__name__, {"Serve": "model_side.callback"})
