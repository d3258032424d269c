"""The default server URL, and the connection details that are printed for a new user."""

DEFAULT_PORT = 8420
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}"


def format_shell_exports(url: str, key: str) -> str:
    return f"export WAKELINE_URL={url}\nexport WAKELINE_API_KEY={key}"


def build_sign_in_link(url: str, token: str) -> str:
    """Puts `token` in the fragment, which a browser sends to no server or proxy."""
    return f"{url.rstrip('/')}/sign-in#{token}"
