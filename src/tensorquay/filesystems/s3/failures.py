"""What a failed request means: whether to repeat it, and which error to raise.

The service's error code decides. The HTTP status serves only where the code is absent or unknown.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from tensorquay import errors
from tensorquay.text import printable


class Remedy(enum.Enum):
    NONE = enum.auto()
    RETRY = enum.auto()
    RECONNECT = enum.auto()
    """As `RETRY`, but no connection was made at all."""
    RENEW = enum.auto()
    """Look up the credentials again."""


@dataclass(frozen=True)
class Failure:
    kind: type[errors.Error]
    reason: str
    remedy: Remedy = Remedy.NONE


CONFLICT = "ConditionalRequestConflict"

_CREDENTIALS_CURE = (
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; "
    "for a public bucket, set AWS_NO_SIGN_REQUEST=true"
)
# By name, since not every supported botocore has them all.
_NO_IDENTITY = (
    "CredentialRetrievalError",
    "LoginError",
    "PartialCredentialsError",
    "ProfileNotFound",
    "RefreshWithMFAUnsupportedError",
    "SSOError",
    "TokenRetrievalError",
)
_CURES = {
    "AuthorizationHeaderMalformed": "check the region",
    "InvalidObjectState": "restore the object from the archive first",
    "NoSuchBucket": "tensorquay never creates a bucket",
    "PermanentRedirect": "check the region",
    "RequestTimeTooSkewed": "set this machine's clock",
    "SignatureDoesNotMatch": "check the secret key",
}
_BY_CODE: dict[str, tuple[type[errors.Error], Remedy]] = {
    code: meaning
    for meaning, codes in {
        (errors.UnavailableError, Remedy.RETRY): (
            "IncompleteBody InternalError OperationAborted RequestLimitExceeded RequestTimeout "
            "ServiceUnavailable SlowDown Throttling ThrottlingException KMS.ThrottlingException"
        ),
        (errors.DataLossError, Remedy.RETRY): "BadDigest XAmzContentChecksumMismatch",
        (errors.AbortedError, Remedy.RETRY): CONFLICT,
        (errors.AbortedError, Remedy.NONE): "NoSuchUpload PreconditionFailed InvalidPart",
        (errors.UnauthenticatedError, Remedy.RENEW): (
            "ExpiredToken ExpiredTokenException InvalidAccessKeyId InvalidToken InvalidTokenId "
            "TokenRefreshRequired"
        ),
        (errors.UnauthenticatedError, Remedy.NONE): "RequestTimeTooSkewed SignatureDoesNotMatch",
        (errors.PermissionDeniedError, Remedy.NONE): "AccessDenied AllAccessDisabled",
        (errors.NotFoundError, Remedy.NONE): "NoSuchBucket NoSuchKey",
        (errors.FailedPreconditionError, Remedy.NONE): (
            "InvalidObjectState XMinioObjectExistsAsDirectory XMinioParentIsObject"
        ),
        (errors.ResourceExhaustedError, Remedy.NONE): (
            "EntityTooLarge QuotaExceeded XMinioAdminBucketQuotaExceeded XMinioStorageFull"
        ),
        (errors.InvalidArgumentError, Remedy.NONE): "EntityTooSmall InvalidPartOrder",
        (errors.UnimplementedError, Remedy.NONE): "NotImplemented",
    }.items()
    for code in codes.split()
}
_BY_STATUS: dict[int, tuple[type[errors.Error], Remedy]] = {
    301: (errors.InvalidArgumentError, Remedy.NONE),
    400: (errors.InvalidArgumentError, Remedy.NONE),
    401: (errors.UnauthenticatedError, Remedy.NONE),
    403: (errors.PermissionDeniedError, Remedy.NONE),
    404: (errors.NotFoundError, Remedy.NONE),
    405: (errors.UnimplementedError, Remedy.NONE),
    408: (errors.UnavailableError, Remedy.RETRY),
    412: (errors.AbortedError, Remedy.NONE),
    416: (errors.OutOfRangeError, Remedy.NONE),
    429: (errors.UnavailableError, Remedy.RETRY),
    501: (errors.UnimplementedError, Remedy.NONE),
    507: (errors.ResourceExhaustedError, Remedy.NONE),
}


def from_reply(code: str, message: str, status: int) -> Failure:
    """The meaning of an error that the service sent."""
    # An error inside a 200 comes from a request that broke down after it was accepted.
    broke = status >= 500 or status == 200
    unknown = (
        (errors.UnavailableError, Remedy.RETRY) if broke else (errors.UnknownError, Remedy.NONE)
    )
    kind, remedy = _BY_CODE.get(code) or _BY_STATUS.get(status) or unknown
    name = code if code and not code.isdigit() else f"HTTP {status}"
    reason = printable(f"{message[:300].rstrip('.')} ({name})" if message else name)
    return Failure(kind, reason, remedy)


def diagnose(cause: Exception) -> Failure | None:
    """The meaning of what the client library raised, or None if it is not about the request."""
    import http.client

    import urllib3.exceptions
    from botocore import exceptions as boto
    from botocore.parsers import ResponseParserError

    text = printable(str(cause)[:400]) or type(cause).__name__
    if isinstance(cause, boto.ClientError):
        detail = cause.response.get("Error", {})
        status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        failure = from_reply(detail.get("Code") or "", detail.get("Message") or "", status)
        if cause.operation_name.startswith(("AssumeRole", "GetRoleCredentials")):
            return Failure(errors.UnauthenticatedError, text, failure.remedy)
        return failure
    if isinstance(cause, boto.NoCredentialsError):
        return Failure(errors.UnauthenticatedError, f"no credentials found; {_CREDENTIALS_CURE}")
    if isinstance(cause, tuple(getattr(boto, name, ()) for name in _NO_IDENTITY)) or (
        isinstance(cause, RuntimeError) and "credentials" in text.lower()
    ):
        return Failure(errors.UnauthenticatedError, text)
    if isinstance(cause, boto.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(cause):
        return Failure(errors.UnavailableError, f"{text}; AWS_CA_BUNDLE names a private authority")
    if isinstance(cause, boto.ConnectionError):
        return Failure(errors.UnavailableError, text, Remedy.RECONNECT)
    if isinstance(cause, boto.ReadTimeoutError | TimeoutError):
        return Failure(errors.DeadlineExceededError, "the service stopped answering", Remedy.RETRY)
    if isinstance(
        cause,
        boto.HTTPClientError
        | boto.IncompleteReadError
        | ResponseParserError
        | http.client.HTTPException
        | urllib3.exceptions.HTTPError
        | OSError,
    ):
        return Failure(errors.UnavailableError, text, Remedy.RETRY)
    if isinstance(cause, boto.BotoCoreError):
        return Failure(errors.InvalidArgumentError, text)
    return None


def cure(cause: Exception, operation: str) -> str:
    """The end of a message, where the service's own leaves out what to do."""
    code = service_code(cause)
    if code == "AccessDenied" and operation == "GetObject":
        return "; without s3:ListBucket, a missing key is denied too"
    return f"; {_CURES[code]}" if code in _CURES else ""


def service_code(error: BaseException) -> str:
    """The service's name for what caused `error`; the status if the reply had no body; or ""."""
    cause = error.__cause__ if isinstance(error, errors.Error) else error
    reply = getattr(cause, "response", None)
    return str(reply.get("Error", {}).get("Code", "")) if isinstance(reply, dict) else ""
