"""Parsers for the values of a row. Each accepts the usual spellings, and raises ValueError for anything else."""

import re
from posixpath import normpath

from packaging.requirements import InvalidRequirement, Requirement

from cudamatrix.rules.facts.gpus import Device, parse_device
from cudamatrix.rules.versions import Version


def _match(pattern: str, text: str, expected: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, text.strip(), re.IGNORECASE | re.ASCII):
        return match
    raise ValueError(f"{text[:60]!r} is not {expected}.")


def cuda(text: str) -> Version:
    """Parse a CUDA release. An update number (11.7.1) is dropped, since the lock pins each library."""
    pattern = r"(?:cuda|cu|v)?[ -]?(?:(\d{1,2})\.(\d{1,2})(?:\.\d+)*|(\d\d)(\d))"
    parts = _match(pattern, text, "a CUDA release with its minor number, such as 12.6").groups()
    return Version.parse(".".join(str(int(part)) for part in parts if part))


def torch(text: str) -> Version:
    if "+" in text:
        raise ValueError(f"write {text.partition('+')[0][:20]} alone: the row's `cuda` chooses the build.")
    return Version.parse(_match(r"(?:v|==)?(\d+\.\d+(?:\.\d+)?)", text, "a torch version such as 2.7.1")[1])


def python(text: str) -> Version:
    return Version.parse(_match(r"(?:python|v)? ?(\d\.\d+(?:\.\d+)?)", text, "a Python version such as 3.11")[1])


def driver(text: str) -> Version:
    if re.fullmatch(r"\d\d\.\d", text.strip()):
        raise ValueError(f'{text} is a CUDA version. Give what nvidia-smi calls "Driver Version", such as 535.104.05.')
    return Version.parse(_match(r"[rv]?(\d{3,4}(?:\.\d+){0,2})", text, "a driver version such as 535.104.05 or 535")[1])


def devices(text: str) -> tuple[Device, ...]:
    """Parse the GPUs of one image, such as 61+86."""
    if re.search(r"\+\s*ptx", text, re.IGNORECASE):
        raise ValueError("leave out +PTX: `arch` names GPUs, and each gets machine code.")
    if re.search("[,;]", text):
        raise ValueError("write [61, 86] for an image each, or 61+86 for one image that serves both.")
    return tuple(parse_device(part) for part in text.split("+"))


def variant(text: str) -> str:
    expected = "a variant: up to 40 letters and digits, with single . _ or - between them"
    return _match(r"(?=.{1,40}$)[a-z0-9]+(?:[._-][a-z0-9]+)*", text, expected)[0].lower()


def requirement(text: str) -> str:
    if re.match(r"\s*[<>=!~]", text):
        raise ValueError(f'{text[:60]!r} has no package name. Inside [ ], quote what has a comma: "numpy>=1.20,<2".')
    try:
        parsed = Requirement(text)
    except InvalidRequirement:
        raise ValueError(f"{text[:60]!r} is not a requirement such as numpy<2. `copy:` takes local projects.") from None
    if parsed.url:
        raise ValueError(f"{parsed.name} is given by URL, which a lock cannot hold. Use an index, or `copy:`.")
    return str(parsed)


def requirement_or_file(text: str) -> str:
    if re.fullmatch(r"(?!-)[\w./-]{0,200}(requirements|/)[\w.-]{0,200}\.(txt|in)", text.strip()):
        raise ValueError(f"for the packages in a file, write -r {text.strip()[:60]}")
    included = re.fullmatch(r"(?:-r\s*|--requirement[\s=]+)(.+)", text.strip())
    return f"-r {included[1]}" if included else requirement(text)


def conda_spec(text: str) -> str:
    spec = text.strip().removeprefix("conda-forge::")
    return _match(r"\w[\w.-]*(?:[ =<>!~][\w .*,|=<>!~+]*)?", spec, "a conda-forge package such as ffmpeg=7")[0].lower()


def debian_name(text: str) -> str:
    return _match(r"[a-z0-9][a-z0-9+.-]+", text, "the name of a Debian package; the lock pins its version")[0].lower()


def image_reference(text: str) -> str:
    return _match(r"[a-z0-9][\w.:/-]{0,400}(?:@sha256:[0-9a-f]{64})?", text, "an image name such as debian:12")[0]


def repository(text: str) -> str:
    pattern = r"[a-z0-9][a-z0-9.-]*(?::\d+)?(?:/[a-z0-9]+(?:[._-]+[a-z0-9]+)*)+/?"
    return (
        _match(pattern, text, "a repository without a scheme or tag, such as localhost:5000/cuda")[0]
        .lower()
        .rstrip("/")
    )


def variable_name(text: str) -> str:
    return _match(r"[a-z_]\w*", text, "the name of an environment variable")[0]


def one_line(text: str) -> str:
    if re.search("[\x00-\x1f\x7f\x85\u2028\u2029]", text):
        raise ValueError("this must be one line, without control characters.")
    return text


def command(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError("a command cannot be empty, or hold a NUL character.")
    return text.strip()


def image_path(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError(f"{text[:60]!r} is not an absolute path in the image, such as /src.")
    path = "/" + normpath(one_line(text)).lstrip("/")
    return path + "/" if text.endswith("/") and path != "/" else path


def module_name(text: str) -> str:
    return _match(r"[a-z_]\w*(?:\.[a-z_]\w*)*", text, "the name of a Python module")[0]


def reason(text: str) -> str:
    if not text.strip():
        raise ValueError("give the reason why this finding is acceptable.")
    return " ".join(text.split())
