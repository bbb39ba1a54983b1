"""Binds a tenant to a user who is not the one that runs the tests."""

import contextlib
import os


@contextlib.contextmanager
def bound_to_another_user(daemon, tenant):
    """Restarts the daemon with the binding, and ends the binding with a reload."""
    config = daemon.directory / "kvtierd.toml"
    config.write_text(f'[tenants."{tenant}"]\nusers = [{os.getuid() + 1}]\n')
    daemon.start("--policy", "lru", "--ram", "64MiB", "--config", str(config))
    yield
    config.write_text("")
    daemon.command("reload")
