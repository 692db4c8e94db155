"""Files that usually hold credentials, and so must not reach a model because they sat in a folder."""

import fnmatch
import re

SECRET = "may hold secrets"

_NAMES = (
    *(".env", ".env[._-]*", "*.env", ".envrc", ".flaskenv", ".dev.vars"),
    *(".netrc", "_netrc", ".npmrc", ".pypirc", ".pgpass", ".my.cnf", ".htpasswd", ".git-credentials", ".dockercfg"),
    *(".ssh", ".aws", ".gnupg", ".kube", "kubeconfig", ".vault-token", ".secrets", "*.tfstate", "*.tfvars"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "*.key", "*.ppk", "*.p12", "*.pfx", "*.jks", "*.keystore"),
    *(f"{stem}.{suffix}" for stem in ("secrets", "credentials") for suffix in ("json", "toml", "yaml", "yml", "ini")),
    "client_secret*.json",
)
_SECRET_NAME = re.compile("|".join(map(fnmatch.translate, _NAMES)))
_TEMPLATE_NAME = re.compile(r"(?:^|[._-])(?:example|sample|template|dist)(?:\.env)?$")
_COPY_SUFFIXES = re.compile(r"(?:\.gz|\.bak|\.backup|\.old|\.orig|~)+$")
# The body must follow, so that code which only mentions the header stays in.
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+(?:[A-Za-z0-9+/]{3}|Proc-Type:)")


def has_secret_name(name: str) -> bool:
    name = _COPY_SUFFIXES.sub("", name.lower())
    return bool(_SECRET_NAME.match(name)) and not _TEMPLATE_NAME.search(name)


def holds_private_key(text: str) -> bool:
    """Whether a key is near the start, as in a PEM bundle or a cloud service account."""
    return _PRIVATE_KEY.search(text, 0, 16384) is not None
