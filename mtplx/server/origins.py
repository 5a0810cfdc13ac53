"""Which origins belong to programs on this machine, as opposed to other sites' web pages."""

import re

# Electron, Tauri and VS Code give their windows these schemes, and a web page cannot have one.
DESKTOP_SCHEMES = ("app://", "file://", "tauri://", "vscode-file://", "vscode-webview://")
# Tauri on Windows and Android uses tauri.localhost in place of its scheme.
LOOPBACK_ORIGIN = re.compile(
    r"https?://(localhost|tauri\.localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]{1,5})?"
)


def is_local_origin(origin: str) -> bool:
    """Whether an Origin header names a page on loopback or a desktop app."""
    origin = origin.lower()
    return origin.startswith(DESKTOP_SCHEMES) or bool(LOOPBACK_ORIGIN.fullmatch(origin))
