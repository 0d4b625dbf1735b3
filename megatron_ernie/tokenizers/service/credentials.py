"""Reading the token and the certificates. gRPC would take bad ones, and fail later without a reason."""

import os
import re
import ssl

import grpc

from megatron_ernie.errors import UserError
from megatron_ernie.files import user_path

TOKEN_VARIABLE = "ERNIE_SERVICE_TOKEN"
MAX_BYTES = 2**22


def read_token(file: str | None, key: str) -> str | None:
    """From `file`, which the setting `key` names, or else from the environment. No message ever quotes it."""
    if file is not None:
        token, origin = _read(file, key).decode("utf-8-sig", errors="replace").strip(), f"{key}={file}"
    elif TOKEN_VARIABLE in os.environ:
        token, origin = os.environ[TOKEN_VARIABLE].strip(), f"the variable {TOKEN_VARIABLE}"
    else:
        return None
    if not re.fullmatch(r"[!-~]{16,1024}", token):
        raise UserError(
            f"{origin} holds no token: that is 16 to 1,024 ASCII characters without spaces. "
            "Make one with: openssl rand -hex 32"
        )
    return token


def server_credentials(cert_file: str, key_file: str) -> grpc.ServerCredentials:
    chain, key = _read(cert_file, "serve.cert_file"), _read(key_file, "serve.key_file")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(user_path(cert_file), user_path(key_file), password="")
    except ssl.SSLError as error:
        raise UserError(
            f"serve.cert_file={cert_file} and serve.key_file={key_file} are not a certificate and its key. "
            "Give both in PEM, and the key without a password."
        ) from error
    return grpc.ssl_server_credentials([(key, chain)])


def channel_credentials(ca_file: str) -> grpc.ChannelCredentials:
    roots = _read(ca_file, "services.ca_file")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(user_path(ca_file))
    except ssl.SSLError as error:
        raise UserError(f"services.ca_file={ca_file} holds no certificate. Name a PEM file.") from error
    return grpc.ssl_channel_credentials(roots)


def _read(file: str, key: str) -> bytes:
    try:
        with user_path(file).open("rb") as opened:
            content = opened.read(MAX_BYTES + 1)
    except OSError as error:
        # Not named, in case the secret itself was pasted in place of its file's name.
        raise UserError(f"the file that {key} names cannot be read: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise UserError(f"{key}={file} is larger than {MAX_BYTES >> 20} MiB. Name the right file.")
    return content
