"""vLLM runs this before it builds its configuration, which is before it imports any connector.

vLLM takes an engine whose connector loads KV for the decode half of a disaggregated pair. So it
lets API callers send media as raw embeddings, which it otherwise allows only with
--enable-mm-embeds, and it keeps memory for media even in text-only mode. kvtier needs neither.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from kvtier._engines.hooks import wrap

_STEP = "_resolve_mm_embedding_inputs"
_CONNECTOR = "KvtierConnector"


def register() -> None:
    from vllm.config import VllmConfig

    if hasattr(VllmConfig, _STEP):  # Any release of vLLM can be installed beside kvtier.
        wrap(VllmConfig, _STEP, _as_without_kvtier)
        register_name()


def register_name() -> None:
    """Under MultiConnector, vLLM's front end finds a connector's statistics only by its name."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    with contextlib.suppress(ValueError):  # It is registered already.
        KVConnectorFactory.register_connector(_CONNECTOR, "kvtier.vllm", _CONNECTOR)


def _as_without_kvtier(resolve: Callable[[Any], None], config: Any) -> None:
    transfer = config.kv_transfer_config
    if transfer and _loaders(vars(transfer)) == {_CONNECTOR}:
        config.kv_transfer_config = None
    try:
        resolve(config)
    finally:
        config.kv_transfer_config = transfer


def _loaders(connector: dict[str, Any]) -> set[str | None]:
    if connector.get("kv_connector") == "MultiConnector":
        children = connector.get("kv_connector_extra_config", {}).get("connectors", [])
        return {name for child in children for name in _loaders(child)}
    return set() if connector.get("kv_role") == "kv_producer" else {connector.get("kv_connector")}
