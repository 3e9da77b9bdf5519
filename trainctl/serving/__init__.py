"""A web page on which to try a model, while it trains or afterwards.

The model's process runs `answers`, `desk` and `site`. Gradio runs in a child of it, which is `server`, `gate`, `page`,
`exchange` and `views`, so that neither a visitor nor a bad file can hold the interpreter's lock or crash it.
"""

from trainctl.core.lazy import exports

__getattr__, __all__ = exports(__name__, {"Serve": "callback"})
