"""The package's one error type."""

from grpc import StatusCode as Code

__all__ = ["CacheError", "Code"]


class CacheError(Exception):
    """Why the daemon could not be asked, or what it refused.

    Lookups and transfers never raise it: they carry it as the `error` of a miss or a short result.
    """

    def __init__(self, code: Code, message: str, is_logged: bool = False) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.is_logged = is_logged
        """The client has warned of it, so its caller need not."""

    def __str__(self) -> str:
        return self.message


def detached(error: CacheError) -> CacheError:
    """A copy to keep in a result. A traceback would keep leases and tensors alive with it."""
    return CacheError(error.code, error.message, error.is_logged)


def no_result() -> CacheError:
    return CacheError(Code.INTERNAL, "the daemon ended the call without a result")
