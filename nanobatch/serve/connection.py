"""uvicorn's HTTP connection, which here hangs up on a client that has stopped reading.

uvicorn closes a connection only once its buffer is empty, and does not stop until all of them are closed.
"""

import asyncio

from uvicorn.protocols.http.auto import AutoHTTPProtocol

from nanobatch.serve import guards


class Connection(AutoHTTPProtocol):  # type: ignore[valid-type, misc]  # uvicorn picks the class as it is imported
    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=0)  # so that writing pauses whenever a byte is left unsent

    def pause_writing(self) -> None:
        super().pause_writing()
        self.hang_up = asyncio.get_running_loop().call_later(guards.READ_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self.hang_up.cancel()
