"""A web page on which to try a model, while it trains or afterwards.

Gradio runs in a child of the model process, so that neither a request nor a bad file can hold the GIL or crash the
model. `model_side/` holds the code of the model process, `web/` that of the server process, and `messages` what they
send each other.
"""

from trainctl.utils.lazy import exports

__getattr__, __all__ = exports(__name__, {"Serve": "model_side.callback"})
