"""The exceptions that zswarm raises. docs/troubleshooting.md says what to do about each."""


class ZswarmError(Exception):
    """The base of all zswarm errors. Raised as such when an object is closed or misused."""


class ConfigError(ZswarmError, ValueError):
    """An argument is wrong. The message names it."""


class JoinError(ZswarmError):
    """This peer could not listen, or no initial peer answered."""


class AuthError(JoinError):
    """This peer was not admitted: the secret is wrong or revoked, or only one side has one."""


class NoGroupError(ZswarmError):
    """No group formed. The tensors are untouched and the call may be repeated."""


class SchemaMismatchError(NoGroupError):
    """This peer's model or settings differ from the others'."""


class RoundError(ZswarmError):
    """A round ended without a result on this peer. The tensors are untouched."""


class OutcomeUnknownError(RoundError):
    """This peer was cut off during the commit, so the others may have applied the round."""


class NonFiniteError(RoundError):
    """This peer's tensors hold NaN or infinity, so the group went on without it."""


class NoDonorError(ZswarmError):
    """No peer could give its state. The tensors are untouched."""


class RemoteError(ZswarmError):
    """Another peer could not serve a request: it is gone, has no handler, or the handler raised."""


class ZswarmTimeout(ZswarmError, TimeoutError):
    """A call's deadline passed. The message says what it was waiting for."""


class RoundTimeout(RoundError, ZswarmTimeout):
    """The timeout of step() passed while its round was under way."""
