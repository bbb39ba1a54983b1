"""llama-cpp-python's OpenAI-compatible server, with kvtier attached to each model that it loads.

It takes that server's flags, and `--kvtier JSON` with the settings of `attach`.
"""

import argparse
import json
import logging
import signal
import sys
from collections.abc import Callable
from typing import Any

from llama_cpp.server import __main__ as stock
from llama_cpp.server.model import LlamaProxy

from kvtier.llama_cpp.prefix_cache import attach, check_settings


def _settings(text: str) -> dict[str, Any]:
    try:
        if not isinstance(settings := json.loads(text), dict):
            raise ValueError("that is not an object")
        check_settings(**settings)
    except ValueError as error:
        example = '\'{"tenant": "team-a"}\''
        raise argparse.ArgumentTypeError(f"{error}. An example: {example}") from None
    return settings


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m kvtier.llama_cpp.server", add_help=False, allow_abbrev=False
    )
    parser.add_argument(
        "--kvtier",
        type=_settings,
        default={},
        metavar="JSON",
        help="kvtier's runtime_dir, weights, tenant, tokens_per_segment, lookup_timeout and "
        "transfer_timeout",
    )
    ours, sys.argv[1:] = parser.parse_known_args()
    if {"-h", "--help"} & set(sys.argv):
        parser.print_help()
    load: Callable[[Any], Any] = LlamaProxy.load_llama_from_model_settings

    def load_and_attach(model: Any) -> Any:
        llm, settings = load(model), dict(ours.kvtier)
        if settings.get("weights"):  # One name must not stand for all of a server's models.
            settings["weights"] += f" {model.model_alias}"
        cache = attach(llm, **settings)
        cache.leave_scores_unmarked()
        if not cache.unsupported and llm.cache:
            logging.getLogger("kvtier").warning("kvtier: --cache is ignored, as kvtier replaces it")
            llm.set_cache(None)
        return llm

    LlamaProxy.load_llama_from_model_settings = staticmethod(load_and_attach)
    # uvicorn raises the signal again once it has stopped. An exit lets the last publish finish.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    stock.main()


if __name__ == "__main__":
    main()
