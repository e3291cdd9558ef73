"""Who may call the server: the API key, the Host header, and what a web page may send."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Iterable

import llamaloom as ll
from llamaloom.host import checks
from llamaloom.server.http.errors import Refusal
from llamaloom.server.http.exchange import Exchange

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)(?:%[\w.%-]+)?\]|([\w.-]+))(?::\d*)?", re.ASCII)
# Public DNS gives nobody a name under these, so no stranger's page can have one.
_PRIVATE = ("*.localhost", "*.local", "*.internal")


class Access:
    """Public names in Host, other than `allowed_hosts`, are refused.

    With None for those, that holds only for a request that came over loopback and needs no key.
    A key keeps web pages out already, and on another address any name may be right.
    """

    def __init__(self, api_key: str | None, allowed_hosts: Iterable[str] | None) -> None:
        if api_key is not None and not (isinstance(api_key, str) and api_key.strip()):
            raise ll.InputError("The API key must be text that is not empty.")
        self._key = api_key and _digest(api_key.strip().encode(errors="surrogateescape"))
        hosts = [allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts
        own = filter(None, [_name(socket.gethostname())])
        self._hosts = [*_PRIVATE, *own, *map(_pattern, hosts or ())]
        self._always = hosts is not None

    def check(self, exchange: Exchange, *, public: bool) -> None:
        """Refuse a request that may not be made. A `public` one needs no key."""
        headers = exchange.headers
        address, _ = exchange.scope.get("server") or ("", None)
        guarded = self._always or (not self._key and _is_loopback(address))
        for host in headers.getlist("host") if guarded else ():
            if not self.allows_host(host):
                raise Refusal(
                    f"The Host header is {host!r:.100}, which is not a name of this server. "
                    "To allow it, start the server with --allowed-host NAME or allowed_hosts.",
                    status=403,
                    code="host_not_allowed",
                )
        if self._key and not public:
            _check_key(exchange, self._key)
        # Any web page may post a form or plain text to any address. JSON needs CORS's consent.
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        posted = exchange.scope["method"] == "POST"
        if posted and "origin" in headers and media_type != "application/json":
            raise Refusal("A browser must send Content-Type: application/json.", status=415)

    def allows_host(self, header: str) -> bool:
        """A page can point its own public name at this machine, but not an address or a word."""
        if "*" in self._hosts or not header:
            return True
        if (name := _name(header)) is None:
            return False
        if "." not in name or _is_address(name):
            return True
        return any(
            name.endswith(host[1:]) if host[0] == "*" else name == host for host in self._hosts
        )


def _check_key(exchange: Exchange, key: bytes) -> None:
    headers, header = exchange.headers, exchange.wire.key_header
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = [token if scheme.lower() == "bearer" else "", headers.get(header or "", "")]
    digests = (_digest(one.strip().encode("latin-1")) for one in given)
    if not any(hmac.compare_digest(digest, key) for digest in digests):
        form = f"{header}: KEY" if header else "Authorization: Bearer KEY"
        message = f"The API key is missing or wrong. Send it as: {form}"
        raise Refusal(message, status=401, code="invalid_api_key")


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key).digest()


def _name(host: str) -> str | None:
    """Without its port, its brackets and a last dot."""
    found = _HOST.fullmatch(host.lower())
    return (found[1] or found[2].removesuffix(".") or None) if found else None


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_loopback(address: str) -> bool:
    # A socket for both kinds of address gives one of IPv4 in IPv6's form.
    address = address.removeprefix("::ffff:")
    return _is_address(address) and ipaddress.ip_address(address).is_loopback


def _pattern(given: object) -> str:
    text = checks.text("An allowed host", given).strip()
    if text == "*" or _is_address(text):
        return text
    start = "*." if text.startswith("*.") else ""
    if (name := _name(text.removeprefix(start))) is None:
        raise ll.InputError(
            f"{text!r:.80} is not a host's name.",
            remedy="Write one like llm.example.com, *.example.com or *, in ASCII.",
        )
    return start + name
