"""The shape of errors in OpenAI's APIs."""

from mtplx.server.protocol import (
    Failure,
    Json,
)

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def error_body(failure: Failure) -> Json:
    message, code = failure.message, failure.code or ERROR_CODES.get(failure.status)
    if failure.overflow:  # clients match these words, and then compact their history
        code = "context_length_exceeded"
        message = (
            "This model's maximum context length is {1} tokens. However, your messages resulted in "
            "{0} tokens, so the input exceeds the context window. "
            "Please reduce the length of the messages."
        ).format(*failure.overflow)
    kind = ERROR_TYPES.get(failure.status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": failure.param, "code": code}}
