"""A TCP proxy on loopback that delays each request, as distance does, and counts the replies."""

import asyncio
import multiprocessing
import socket
from contextlib import contextmanager, suppress


@contextmanager
def delaying(port, seconds):
    """Gives its own port, and a shared count of the bytes that the server at `port` has sent."""
    context = multiprocessing.get_context("spawn")
    sent = context.RawValue("q", 0)
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        process = context.Process(target=_serve, args=(listener, port, seconds, sent), daemon=True)
        process.start()
        try:
            yield listener.getsockname()[1], sent
        finally:
            process.kill()
            process.join()


def _serve(listener, port, seconds, sent):
    async def connect(client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection(
            "127.0.0.1", port, limit=1 << 20
        )
        await asyncio.gather(
            forward(client_reader, server_writer, is_request=True),
            forward(server_reader, client_writer, is_request=False),
        )

    async def forward(reader, writer, is_request):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                if is_request:
                    await asyncio.sleep(seconds)
                else:
                    sent.value += len(data)
                writer.write(data)
                await writer.drain()
        writer.close()

    async def serve():
        await (await asyncio.start_server(connect, sock=listener)).serve_forever()

    asyncio.run(serve())
