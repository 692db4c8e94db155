"""Archives and secrets for the loader's tests."""

import io
import tarfile
import zipfile

# In two pieces, so that secret scanners pass over this file.
KEY_HEADER = "-----BEGIN RSA " + "PRIVATE KEY-----"
KEY = f"{KEY_HEADER}\nbm90IGEga2V5\n"
PNG = b"\x89PNG\r\n\x1a\n\0\0"


def _pairs(members):
    for name, content in members.items() if isinstance(members, dict) else members:
        yield name, content.encode() if isinstance(content, str) else content


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in _pairs(members):
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(members, compression="", **options):
    """A member's content may also be a dict of its header's fields."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=f"w:{compression}", **options) as archive:
        for name, content in _pairs(members):
            info = tarfile.TarInfo(name)
            for field, value in (content if isinstance(content, dict) else {"size": len(content)}).items():
                setattr(info, field, value)
            archive.addfile(info, None if isinstance(content, dict) else io.BytesIO(content))
    return buffer.getvalue()
