"""The `trainctl serve` command."""

from trainctl.cli.arguments import Parser
from trainctl.utils.errors import InputError

_EXAMPLES = """\
  trainctl serve RUN
  trainctl serve RUN --port 8000 --max-new-tokens 1000
  TRAINCTL_PASSWORD=... trainctl serve RUN --host 0.0.0.0      for other machines too
  trainctl fit '+callback=[serve]'                             the same page, while the model trains"""
_NUMERIC_OPTIONS = ("port", "max_queue", "max_upload_mb", "max_new_tokens")


def run(arguments: list[str]) -> int:
    """Serve a run's best checkpoint on a web page, until the process is stopped."""
    parser = Parser("serve", "Try a run's best checkpoint on a web page.", _EXAMPLES)
    parser.add_run()
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument(
        "--port", type=int, metavar="N", help="0 lets the system choose (default: the first free from 7860)"
    )
    parser.add_argument("--share", action="store_true", help="also open a public link, through Gradio's servers")
    parser.add_argument(
        "--no-password", action="store_true", help="allow --host and --share without TRAINCTL_PASSWORD set"
    )
    parser.add_argument(
        "--max-queue", type=int, metavar="N", help="requests that may wait besides the 4 that run (default: 16)"
    )
    parser.add_argument("--max-upload-mb", type=float, metavar="MB", help="the largest file (default: 20)")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="the longest reply (default: 256)")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:1 or mps (default: auto)")
    parsed = parser.parse(arguments)

    from trainctl.core.schema import load
    from trainctl.serving.model_side.server_process import listen
    from trainctl.serving.options import ServerOptions
    from trainctl.storage.locate import best_checkpoint, origin_of

    options = ServerOptions(host=parsed.host, share=parsed.share, require_password=not parsed.no_password)
    for name in _NUMERIC_OPTIONS:
        value = getattr(parsed, name)
        if value is None:
            continue
        try:
            validated = load(ServerOptions, {name: value})
        except InputError as error:
            flag = f"--{name.replace('_', '-')}"
            raise InputError(str(error).replace(f"'{name}'", flag)) from None
        setattr(options, name, getattr(validated, name))
    options.check("--no-password")
    checkpoint = best_checkpoint(parsed.run)
    origin = origin_of(parsed.run)

    with listen(options.host, options.port, exact=options.port is not None) as listener:
        from trainctl.runner.restore import restore
        from trainctl.serving.model_side.standalone import serve

        trained = restore(checkpoint, origin, device=parsed.device, trust=parsed.trust)
        serve(trained, checkpoint, origin, listener, options)
