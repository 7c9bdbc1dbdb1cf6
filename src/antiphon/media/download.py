"""Downloads media over HTTP without letting a request reach the server's own network."""

import asyncio
import functools
import socket
import zlib
from contextlib import aclosing, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx

from antiphon.protocol.errors import InvalidRequest, LimitExceeded

TIMEOUT_SECONDS = 30
MAX_REDIRECTS = 5

_CONNECT_SECONDS = 5
_HEADERS = {"User-Agent": "antiphon (media fetcher)", "Accept": "*/*", "Accept-Encoding": "identity"}
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
_PROTOCOL_ASSIGNMENTS = ip_network("192.0.0.0/24")  # Python before 3.11.10 calls most of it global.

_tls_context = functools.cache(httpx.create_ssl_context)


async def download(url: str, allowed_domains: tuple[str, ...], max_bytes: int) -> bytes:
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            target = httpx.URL(url)
            for _ in range(MAX_REDIRECTS + 1):
                addresses = await _permitted_addresses(target, allowed_domains)
                # A bare transport uses no proxy, keeps no cookies and follows no redirect unchecked.
                async with (
                    httpx.AsyncHTTPTransport(verify=_tls_context()) as transport,
                    aclosing(await _get(transport, target, addresses)) as response,
                ):
                    if not response.has_redirect_location:
                        return await _read_body(response, max_bytes)
                    target = target.join(response.headers["Location"])
    except TimeoutError as error:
        raise LimitExceeded(
            f"The download took longer than the limit of {TIMEOUT_SECONDS} seconds."
        ) from error
    except (httpx.InvalidURL, ValueError) as error:
        raise InvalidRequest("The media URL is not valid.") from error
    except (httpx.HTTPError, OSError, zlib.error) as error:
        raise InvalidRequest(f"The media could not be downloaded: {str(error) or repr(error)}.") from error
    raise LimitExceeded(f"The media URL redirects more than the limit of {MAX_REDIRECTS} times.")


def check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise LimitExceeded(f"The media is larger than the limit of {max_bytes:,} bytes.")


def is_public(address: str) -> bool:
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        embedded = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        return is_public(str(embedded)) if embedded else ip in _GLOBAL_UNICAST and ip.is_global
    return ip.is_global and not ip.is_multicast and ip not in _PROTOCOL_ASSIGNMENTS


async def _permitted_addresses(url: httpx.URL, allowed_domains: tuple[str, ...]) -> list[str]:
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise InvalidRequest("A media URL, and any redirect from it, must be a valid http: or https: URL.")
    host = url.raw_host.decode()
    allowed = {domain.lower().strip("[].") for domain in allowed_domains}
    if allowed and allowed.isdisjoint({host.rstrip("."), url.host.rstrip(".")}):
        raise InvalidRequest(f"The host {url.host} is not listed in --allowed-media-domains.")
    addresses = await _resolve(host)
    if not allowed and not all(map(is_public, addresses)):
        raise InvalidRequest(f"The host {url.host} is not public, so it needs --allowed-media-domains.")
    return addresses


async def _resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in found]


async def _get(transport: httpx.AsyncHTTPTransport, url: httpx.URL, addresses: list[str]) -> httpx.Response:
    """Connects to the addresses that were checked, because a second lookup could answer differently."""
    headers = {**_HEADERS, "Host": url.netloc.decode()}
    extensions = {"sni_hostname": url.raw_host.decode(), "timeout": {"connect": _CONNECT_SECONDS}}
    *others, last = (
        httpx.Request("GET", url.copy_with(host=address), headers=headers, extensions=extensions)
        for address in addresses
    )
    for request in others:
        with suppress(httpx.ConnectError, httpx.ConnectTimeout):
            return await transport.handle_async_request(request)
    return await transport.handle_async_request(last)


async def _read_body(response: httpx.Response, max_bytes: int) -> bytes:
    if not response.is_success:
        raise InvalidRequest(f"The media URL answered with HTTP status {response.status_code}.")
    check_size(int(response.headers.get("Content-Length", 0)), max_bytes)
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        check_size(len(body), max_bytes)
    # Object stores send compressed files unasked, and httpx would inflate them without a bound.
    if response.headers.get("Content-Encoding", "").lower() not in ("gzip", "x-gzip", "deflate"):
        return bytes(body)
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # Takes a gzip or a zlib header.
    inflated = await asyncio.to_thread(inflater.decompress, body, max_bytes + 1)
    check_size(len(inflated), max_bytes)
    return inflated
