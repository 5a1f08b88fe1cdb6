"""python generate.py serve: its flags, and the process around the app."""

import argparse
import gc
import ipaddress
import os
import signal
import socket
from collections.abc import Sequence
from importlib.util import find_spec

from nanobatch.checkpoint.load import load, way_of
from nanobatch.checkpoint.packed_format import quantised_as
from nanobatch.engine.engine import Engine
from nanobatch.jobs.flags import Parser, add_model_flags
from nanobatch.jobs.messages import exit_status, say
from nanobatch.jobs.row_flags import as_number
from nanobatch.request.rules import whole


def run_server(argv: Sequence[str]) -> int:
    """Returns the exit status."""
    return exit_status(lambda: serve(parse_flags(argv)))


def parse_flags(argv: Sequence[str]) -> argparse.Namespace:
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise ValueError("the server needs two more packages: pip install fastapi uvicorn")
    from nanobatch.serve.app import MAX_BODY, MAX_QUEUE

    about = "Serve a model over OpenAI's protocol: /v1/chat/completions, /v1/completions, /v1/models and /health."
    parser, count = Parser(usage="%(prog)s serve [options]", description=about, allow_abbrev=False), as_number(whole(1))
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s, this computer only)")
    add("--port", type=as_number(whole(0, 65535)), default=8000, help="0 takes a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help="what clients must send as their key (default: $NANOBATCH_API_KEY, or none)")
    add("--served-model-name", metavar="NAME", help="what clients call the model (default: as in --model)")
    add("--max-body", metavar="BYTES", type=count, default=MAX_BODY, help="of one request (default: %(default)s)")
    add("--max-queue", metavar="ROWS", type=count, default=MAX_QUEUE, help="running or waiting (default: %(default)s)")
    add_model_flags(parser)
    flags = parser.parse_args(argv)
    flags.api_key = os.environ.get("NANOBATCH_API_KEY") if flags.api_key is None else flags.api_key
    if flags.api_key is not None and not flags.api_key.strip():  # as from an unset variable in --api-key "$KEY"
        parser.error("the API key is empty; give one, or leave it out")
    return flags


def serve(flags: argparse.Namespace) -> int:
    import uvicorn

    from nanobatch.serve.app import make_app
    from nanobatch.serve.connection import Connection

    with bound_socket(flags.host, flags.port) as listener:  # first, as loading may take minutes
        host, port = listener.getsockname()[:2]
        if flags.api_key is None and not ipaddress.ip_address(host).is_loopback:
            say(f"warning: whoever can reach {host} can use the model; give an --api-key")
        how = {name: getattr(flags, name) for name in ("device", "dtype", "quantize", "revision", "adapter")}
        if flags.quantize is None and flags.dtype is None:
            how["quantize"] = "auto"
        model, tokenizer = load(flags.model, trainable=False, **how)
        arithmetic = quantised_as(model) or str(next(model.parameters()).dtype).removeprefix("torch.")
        with Engine(model, tokenizer, flags.batch_size, flags.max_memory, quiet=True) as engine:
            name = flags.served_model_name or flags.model
            app = make_app(engine, name, flags.api_key, flags.max_body, flags.max_queue)
            # An idle connection stays open for longer than clients keep theirs, so none is closed under a request.
            config = uvicorn.Config(app, http=Connection, log_level="warning", access_log=False, timeout_keep_alive=75)
            server = uvicorn.Server(config)
            # uvicorn finishes the running requests, and then raises the signal again, which would kill the process.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, server.handle_exit)
            gc.freeze()  # or each full collection walks through all of torch, while every stream waits
            listener.listen(server.config.backlog)
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
            say(f"serving {name} ({way_of(model)} in {arithmetic}) at {url}")
            server.run([listener])
            gc.unfreeze()  # or libraries report what is frozen as leaked
    return 0


def bound_socket(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(addresses)  # IPv4, where a name has both kinds
        listener = socket.socket(family, kind, protocol)
        if os.name == "posix":  # so that a restart need not wait for the old connections to time out
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}; see --host and --port") from None
    return listener
