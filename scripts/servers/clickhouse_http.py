#!/usr/bin/env python3
"""Serve ClickHouse's HTTP interface on loopback from the embedded ClickHouse engine.

    pip install --no-deps chdb-core && pip install lz4
    clickhouse_http.py DATA_DIR PORT

Every statement runs in the real engine (chdb-core, published by ClickHouse). Only the
HTTP framing is done here. Not covered: users and passwords, TLS, replication, async inserts.
"""

import email
import re
import struct
import sys
import tempfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import chdb
import lz4.block

DATA_DIR, PORT = sys.argv[1], int(sys.argv[2])
INSERT = re.compile(rb"\s*(INSERT\s+INTO\s.*?)\s+FORMAT\s+(\w+)[ \t]*\n?", re.IGNORECASE | re.DOTALL)
TRAILING_FORMAT = re.compile(r"\sFORMAT\s+(\w+)\s*;?\s*$", re.IGNORECASE)
PROTOCOL_OPTIONS = {"compress", "query_id", "session_id", "user", "password", "wait_end_of_query"}
LZ4_METHOD = 0x82


def decompress(body: bytes) -> bytes:
    """Undo ClickHouse's block framing: checksum (16), method (1), two sizes (4 + 4), data."""
    blocks, at = [], 0
    while at < len(body):
        method, framed, plain = struct.unpack_from("<BII", body, at + 16)
        if method != LZ4_METHOD:
            raise ValueError(f"only LZ4 blocks are supported, got method {method:#x}")
        blocks.append(lz4.block.decompress(body[at + 25 : at + 16 + framed], plain))
        at += 16 + framed
    return b"".join(blocks)


def execute(options: dict[str, str], body: bytes) -> bytes:
    if options.pop("decompress", "0") == "1":
        body = decompress(body)
    statement = options.pop("query", "").encode() + b"\n" + body
    output_format = options.pop("default_format", "TabSeparated")
    database = options.pop("database", None)
    params = {k[6:]: options.pop(k) for k in list(options) if k.startswith("param_")}

    with chdb.connect(DATA_DIR) as connection:
        if database:
            connection.query(f"USE `{database}`")
        for name in options.keys() - PROTOCOL_OPTIONS:
            value = options[name].replace("\\", "\\\\").replace("'", "\\'")
            connection.query(f"SET `{name}` = '{value}'")
        if insert := INSERT.match(statement):
            # The engine's streaming insert hides a failure that comes after parsing, as in a materialized view.
            with tempfile.NamedTemporaryFile() as rows:
                rows.write(statement[insert.end() :])
                rows.flush()
                connection.query(
                    f"{insert[1].decode()} FROM INFILE '{rows.name}' FORMAT {insert[2].decode()}"
                )
            return b""
        sql = statement.decode()
        if named := TRAILING_FORMAT.search(sql):
            sql, output_format = sql[: named.start()], named[1]
        return bytes(connection.query(sql, output_format, params=params).bytes())


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        url = urlsplit(self.path)
        options, body = dict(parse_qsl(url.query)), self.read_body()
        if self.headers.get_content_type() == "multipart/form-data":
            header = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
            for part in email.message_from_bytes(header + body).walk():
                name = part.get_param("name", header="Content-Disposition")
                value = part.get_payload(decode=True)
                if isinstance(name, str) and isinstance(value, bytes):
                    options[name] = value.decode()
            body = b""
        if url.path == "/ping" or not (body or "query" in options):
            return self.reply(200, b"Ok.\n")
        try:
            self.reply(200, execute(options, body))
        except (RuntimeError, ValueError, chdb.ChdbError) as error:
            code = re.search(r"Code: (\d+)", str(error))
            self.reply(500, f"{error}\n".encode(), code[1] if code else "1000")

    do_GET = do_POST

    def read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline().split(b";")[0], 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def reply(self, status: int, body: bytes, exception_code: str | None = None) -> None:
        self.send_response(status)
        if exception_code:
            self.send_header("X-ClickHouse-Exception-Code", exception_code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    # The engine shuts down with its last connection, so one stays open.
    with chdb.connect(DATA_DIR):
        ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
