"""This module tells which files usually hold credentials."""

import fnmatch
import re

SECRET = "may hold secrets"

# Files that usually hold credentials must not reach a model merely because they lie in a folder.
_SECRET_NAMES = (
    *(".env", ".env[._-]*", "*.env", ".envrc", ".flaskenv", ".dev.vars"),
    *(".netrc", "_netrc", ".npmrc", ".pypirc", ".pgpass", ".my.cnf", ".htpasswd", ".git-credentials", ".dockercfg"),
    *(".ssh", ".aws", ".gnupg", ".kube", "kubeconfig", ".vault-token", ".secrets", "*.tfstate", "*.tfvars"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "*.key", "*.ppk", "*.p12", "*.pfx", "*.jks", "*.keystore"),
    *(f"{stem}.{suffix}" for stem in ("secrets", "credentials") for suffix in ("json", "toml", "yaml", "yml", "ini")),
    "client_secret*.json",
)
_SECRET_NAME = re.compile("|".join(map(fnmatch.translate, _SECRET_NAMES)))
_TEMPLATE_NAME = re.compile(r"(?:^|[._-])(?:example|sample|template|dist)(?:\.env)?$")
_COPY_SUFFIXES = re.compile(r"(?:\.gz|\.bak|\.backup|\.old|\.orig|~)+$")
# The body must follow, so that code which only mentions the header stays in.
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+(?:[A-Za-z0-9+/]{3}|Proc-Type:)")

_BINARY_SECRET_NAME = re.compile(r".*\.(?:kdbx?|keytab|pk8|keychain(?:-db)?)|(?:credentials|access_tokens|key[34])\.db")
_PACKING_SUFFIXES = re.compile(r"(?:\.(?:zip|tar|t?[gx]z|t?bz2|zst))+$")
_SWAP_FILE = re.compile(r"^\.(.+\..+)\.sw[op]$")


def has_secret_name(name: str) -> bool:
    """Return whether a file or folder of this name usually holds credentials."""
    name = _COPY_SUFFIXES.sub("", name.lower())
    return bool(_SECRET_NAME.match(name)) and not _TEMPLATE_NAME.search(name)


def has_binary_secret_name(name: str) -> bool:
    """Return whether a file that is not text is named as a store of keys, or as a packed copy of a secret."""
    name = _PACKING_SUFFIXES.sub("", _SWAP_FILE.sub(r"\1", name.lower()))
    return has_secret_name(name) or _BINARY_SECRET_NAME.fullmatch(name) is not None


def holds_private_key(text: str) -> bool:
    """Return whether a private key is near the start, as in a PEM bundle or a cloud service account."""
    return _PRIVATE_KEY.search(text, 0, 16384) is not None
