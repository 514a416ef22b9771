"""router.py nat-pmp|upnp INSIDE_ADDRESS OUTSIDE_ADDRESS: the port mapping of a home router, for a NatNetwork's gateway.

It stands in for miniupnpd, which refuses an outside address that is kept for documentation. It prints a line for each
request that changes a mapping, and ends when its input closes. It follows RFC 6886 and UPnP's WANIPConnection:1.
"""

import http.server
import re
import socket
import struct
import subprocess
import sys
import threading

PROTOCOL, INSIDE, OUTSIDE = sys.argv[1:]
# The peer's own port is taken outside, so that it must use what the router gives it.
TAKEN_PORT = 4001
NAT_PMP_LEASE_S = 3
SERVICE = "urn:schemas-upnp-org:service:WANIPConnection:1"
DEVICE = "urn:schemas-upnp-org:device:InternetGatewayDevice:1"
DESCRIPTION = f"""<?xml version="1.0"?><root><device><deviceType>{DEVICE}</deviceType><serviceList>
<service><serviceType>urn:schemas-upnp-org:service:WANCommonInterfaceConfig:1</serviceType>
<controlURL>/common</controlURL></service>
<service><serviceType>{SERVICE}</serviceType><controlURL>/control</controlURL></service>
</serviceList></device></root>"""


def add(outside_port: int, host: str, port: int) -> None:
    subprocess.run(["nft", f"add element ip nat forwarded {{ {outside_port} : {host} . {port} }}"], check=True)
    print("added", outside_port, host, port, flush=True)


def remove(outside_port: int) -> None:
    subprocess.run(["nft", f"delete element ip nat forwarded {{ {outside_port} }}"], check=True)
    print("removed", outside_port, flush=True)


def serve_nat_pmp(server: socket.socket) -> None:
    while True:
        request, sender = server.recvfrom(100)
        if request[1] == 0:
            server.sendto(struct.pack("!BBHI", 0, 128, 0, 1) + socket.inet_aton(OUTSIDE), sender)
            continue
        port, _, lease_s = struct.unpack("!HHI", request[4:])
        if lease_s:
            add(TAKEN_PORT + 1, sender[0], port)
        else:
            remove(TAKEN_PORT + 1)
        given = (TAKEN_PORT + 1, NAT_PMP_LEASE_S) if lease_s else (0, 0)
        server.sendto(struct.pack("!BBHIHHI", 0, 128 + request[1], 0, 1, port, *given), sender)


def serve_discovery(server: socket.socket, http_port: int) -> None:
    answer = (
        f"HTTP/1.1 200 OK\r\nST: {DEVICE}\r\nUSN: uuid:1::{DEVICE}\r\nLOCATION: http://{INSIDE}:{http_port}/\r\n\r\n"
    )
    while True:
        server.sendto(answer.encode(), server.recvfrom(2000)[1])


class Control(http.server.BaseHTTPRequestHandler):
    def answer(self, status: int, body: str) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self) -> None:
        self.answer(200, DESCRIPTION)

    def do_POST(self) -> None:
        action = self.headers["SOAPAction"].strip('"').split("#")[1]
        given = dict(re.findall(r"<(New\w+)>([^<]*)<", self.rfile.read(int(self.headers["Content-Length"])).decode()))
        results = {"NewExternalIPAddress": OUTSIDE, "NewConnectionStatus": "Connected"}
        if action == "AddPortMapping" and int(given["NewExternalPort"]) == TAKEN_PORT:
            results = {"errorCode": "718"}
        elif action == "AddPortMapping":
            add(int(given["NewExternalPort"]), given["NewInternalClient"], int(given["NewInternalPort"]))
        elif action == "DeletePortMapping":
            remove(int(given["NewExternalPort"]))
        fields = "".join(f"<{name}>{value}</{name}>" for name, value in results.items())
        self.answer(500 if "errorCode" in results else 200, f"<s:Envelope><s:Body>{fields}</s:Body></s:Envelope>")


class ControlServer(http.server.HTTPServer):
    def server_bind(self) -> None:
        """The usual one looks its own name up."""
        self.socket.bind(self.server_address)


datagrams = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
if PROTOCOL == "nat-pmp":
    datagrams.bind((INSIDE, 5351))
    threading.Thread(target=serve_nat_pmp, args=[datagrams], daemon=True).start()
else:
    control = ControlServer((INSIDE, 0), Control)
    datagrams.bind(("", 1900))
    group = socket.inet_aton("239.255.255.250") + socket.inet_aton(INSIDE)
    datagrams.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group)
    threading.Thread(target=control.serve_forever, daemon=True).start()
    threading.Thread(target=serve_discovery, args=[datagrams, control.socket.getsockname()[1]], daemon=True).start()
print("ready", flush=True)
sys.stdin.read()
